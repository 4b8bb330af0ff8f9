"""The program itself. Unless the search feeds back, the network runs on whole utterances, which is faster."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from bridge.dropin.bridge_decoder import open_bridge_decoder
from bridge.dropin.fallback import hand_over
from bridge.dropin.guard import guard_inputs
from bridge.dropin.network import open_forwarder
from bridge.dropin.online2.feedback import Feedback
from bridge.dropin.online2.inputs import Arrivals, OnlineFrontEnd
from bridge.dropin.online2.options import Online2Options
from bridge.dropin.tables import write_outputs
from bridge.engine.live_network import CarriedNetwork
from bridge.engine.local_model import LocalModel
from bridge.errors import InputError, UnsupportedGraphError
from bridge.features.options import SPECTRA
from bridge.forward.request import Utterance
from bridge.importer.prepare import prepare
from bridge.model.description import Description
from bridge.model.input_file import InputFile
from bridge.model.source import open_source
from bridge.search.options import choose_search


def online2(
    argv: Sequence[str], args: Online2Options, model: str, graph: str, spk2utt: str, waves: str, out: str
) -> None:
    """Decode each speaker's recordings in turn, and write their lattices to `out`."""
    feedback = Feedback.of(argv, args)
    if args.add_pitch or args.feature_type not in SPECTRA or choose_search(args.search) == "kaldi":
        hand_over(argv, args, [], InputError("only Kaldi's program has online pitch, PLP features or its search"))
    if feedback and args.extra_left_context_initial:
        hand_over(argv, args, [], InputError("only Kaldi's program takes extra context a chunk at a time"))
    if feedback:
        args.server = ""  # a server takes whole utterances
    (guard := guard_inputs([out], model, waves, args, graph)).protect(spk2utt)
    with ExitStack() as stack:
        source, front_end = stack.enter_context(open_source(model)), OnlineFrontEnd(args)
        if source.network.format != "nnet3" or not source.network.has_transition_model:
            raise InputError(f"{model}: expected an nnet3 acoustic model")
        options = args.forward_options(use_priors=True, acoustic_scale=1.0)
        forwarder = stack.enter_context(open_forwarder(argv, args, source, options, guard))
        file, factor = InputFile(graph, stack), args.frame_subsampling_factor
        try:
            decoder = stack.enter_context(open_bridge_decoder(args, source.network, file, [out]))
        except UnsupportedGraphError as error:
            hand_over(argv, args, [source.network, file], error)
        description = prepare(source.for_request(factor, looped=True))[1]
        utterances = _checked(front_end.read(spk2utt, waves), description, model)
        if feedback and isinstance(forwarder, LocalModel):
            network = CarriedNetwork(forwarder, options, factor, args.frames_per_chunk)
            phones, seconds = decoder.transitions.phones, factor * front_end.spectrum.shift / front_end.spectrum.rate
            for arrivals in utterances:
                decoder.drive(arrivals.key, functools.partial(feedback.decode, arrivals, network, phones, seconds))
        else:
            unit = math.lcm(factor, description.chunking.modulus if description.chunking else 1)
            step, (_, right) = -(-args.frames_per_chunk // unit) * unit, description.context or (0, 0)
            whole = (_as_whole(arrivals, step, right) for arrivals in utterances)
            write_outputs(forwarder, whole, options, args, lambda out: decoder.decode(out.key, out.shape, out.blocks))


def _checked(utterances: Iterator[Arrivals], description: Description, model: str) -> Iterator[Arrivals]:
    for arrivals in utterances:
        found = arrivals.features.shape[1], arrivals.ivectors.dim if arrivals.ivectors else 0
        if found != (expected := (description.input_dim, description.ivector_dim)):
            raise InputError(f"the features and i-vectors have {found} dimensions, but {model} takes {expected}")
        yield arrivals


def _as_whole(arrivals: Arrivals, step: int, right: int) -> Utterance:
    """An utterance with the i-vector that each `step` of the network has, once the frames to its `right` have come."""
    key, features, ready, ivectors, ends, cmvn = arrivals
    rows = None
    if ivectors:
        needed = np.arange(step, len(features) + step, step) + right
        by_step = ivectors.after(ends[np.minimum(ready.searchsorted(needed), len(ready) - 1)])
        rows = by_step.take((np.arange(needed[-1] + 1) - right) // step - 1, axis=0, mode="clip")
    return Utterance(key, cmvn.apply(features) if cmvn else features, rows)
