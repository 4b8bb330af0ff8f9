"""What nnet3-latgen-faster does."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from bridge.dropin.decoder import Decoder, look_up
from bridge.dropin.decoder_choice import open_composing_decoder, open_decoder
from bridge.dropin.guard import guard_inputs
from bridge.dropin.ivectors import with_ivectors
from bridge.dropin.network import open_forwarder
from bridge.dropin.options import LatgenOptions, Nnet3SearchOptions
from bridge.dropin.tables import read_inputs, write_outputs
from bridge.errors import InputError
from bridge.forward.request import Output, Utterance
from bridge.model.input_file import InputFile
from bridge.model.priors import read_log_priors
from bridge.model.source import open_source
from bridge.overwrites import OutputGuard


def nnet3_latgen_faster(
    argv: Sequence[str], args: LatgenOptions, model: str, graph: Sequence[str], rspecifier: str, *outputs: str
) -> None:
    """Run the network and search its output.

    `graph` names one file or table, or else the three files of a graph that is composed during the search. `outputs`
    are for lattices and, optionally, words and alignments.
    """
    guard = guard_inputs(outputs, model, rspecifier, args, *graph)
    if args.threads == 1:  # the job has been given as many cores as it has decoding threads
        args.threads = max(args.num_threads, 1)

    def open_search(transitions: InputFile) -> AbstractContextManager[Decoder]:
        if len(graph) == 1:
            return open_decoder(args, transitions, graph[0], outputs)
        return open_composing_decoder(argv, args, transitions, graph, outputs)

    search_network(argv, args, model, rspecifier, guard, open_search)


def search_network(
    argv: Sequence[str],
    args: Nnet3SearchOptions,
    model: str,
    rspecifier: str,
    guard: OutputGuard,
    open_search: Callable[[InputFile], AbstractContextManager[Decoder]],
) -> None:
    """Give each utterance's scores to the decoder that `open_search` makes for the transition model."""
    with ExitStack() as stack:
        source = stack.enter_context(open_source(model, args.feature_transform))
        if not args.transition_model and not source.network.has_transition_model:
            raise InputError(f"{model} has no transition model: name a .mdl file with --transition-model=")
        # The search is the one place where the acoustic scale is applied.
        options = args.forward_options(
            use_priors=True,
            log_priors=read_log_priors(args.class_frame_counts),
            acoustic_scale=1.0,
            no_softmax=source.origin != "nnet3",
        )
        forwarder = stack.enter_context(open_forwarder(argv, args, source, options, guard))
        transitions = InputFile(args.transition_model, stack) if args.transition_model else source.network
        decoder = stack.enter_context(open_search(transitions))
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
