"""`kaldi-bridge nnet3-latgen-faster`, also under its -parallel and -batch names."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass

from bridge.cli.nnet3_shared import Nnet3Options, with_ivectors
from bridge.cli.standing_in import USE_GPU_HELP, open_forwarder
from bridge.cli.streaming import read_inputs, write_outputs
from bridge.dropin.decoder import DecoderOptions, look_up
from bridge.dropin.fallback import parse_or_hand_over
from bridge.dropin.guard import guard_inputs
from bridge.dropin.priors import read_log_priors
from bridge.dropin.searches import open_decoder
from bridge.engine.request import Output, Utterance
from bridge.errors import InputError
from bridge.kaldi.options import option
from bridge.kaldi.streams import reserve_stdout
from bridge.model.input_file import InputFile
from bridge.model.source import open_source

USAGE = """Generate lattices with an nnet3, nnet1 or ONNX model.
Usage: nnet3-latgen-faster [options] <model-in> <fst-in|fsts-rspecifier> <features-rspecifier> \
<lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: nnet3-latgen-faster --frame-subsampling-factor=3 --acoustic-scale=1.0 final.mdl HCLG.fst \
scp:feats.scp ark:lat.ark
"""


@dataclass
class Arguments(Nnet3Options, DecoderOptions):
    use_gpu: str = option("no", USE_GPU_HELP, ours=True)
    transition_model: str = option("", "A .mdl file; needed if the model is not one", ours=True)
    feature_transform: str = option("", "As for nnet-forward", ours=True)
    class_frame_counts: str = option("", "As for nnet-forward", ours=True)


@dataclass
class BatchArguments(Arguments):
    use_gpu: str = option("optional", USE_GPU_HELP)


def run(argv: list[str]) -> None:
    reserve_stdout()
    cls = BatchArguments if argv[0].endswith("-batch") else Arguments
    args, (model, graph, rspecifier, *outputs) = parse_or_hand_over(cls, USAGE, argv, range(4, 7))
    guard = guard_inputs(outputs, model, rspecifier, args, graph)
    if args.threads == 1:  # the job has been given as many cores as it has decoding threads
        args.threads = max(args.num_threads, 1)
    with ExitStack() as stack:
        source = stack.enter_context(open_source(model, args.feature_transform))
        if not args.transition_model and not source.network.has_transition_model:
            raise InputError(f"{model} has no transition model: name a .mdl file with --transition-model=")
        # The search is the one place where the acoustic scale is applied.
        options = args.nnet3_request(
            use_priors=True,
            log_priors=read_log_priors(args.class_frame_counts),
            acoustic_scale=1.0,
            no_softmax=source.origin != "nnet3",
        )
        forwarder = stack.enter_context(open_forwarder(argv, args, source, options, guard))
        transitions = InputFile(args.transition_model, stack) if args.transition_model else source.network
        decoder = stack.enter_context(open_decoder(args, transitions, graph, outputs))
        if decoder.keys is None:
            inputs = read_inputs(rspecifier, args, forwarder, guard)
        elif forwarder.sample_rate:
            raise InputError("a table of graphs needs a model that takes features")
        else:
            inputs = (Utterance(key, features) for key, features in look_up(decoder.keys, rspecifier, "features"))

        # Each key that has been read, and whether it is skipped. The network runs ahead of the search.
        order: deque[tuple[str, bool]] = deque()

        def decode(output: Output) -> None:
            while (entry := order.popleft())[1]:
                decoder.skip(entry[0])
            decoder.decode(output.key, output.shape, output.blocks)

        write_outputs(forwarder, with_ivectors(inputs, args, lambda *entry: order.append(entry)), options, args, decode)
        for key, _ in order:
            decoder.skip(key)
