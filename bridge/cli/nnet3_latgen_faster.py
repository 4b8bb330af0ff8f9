"""`kaldi-bridge nnet3-latgen-faster`, also under its -parallel and -batch names."""

import dataclasses
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from bridge.cli.nnet3_shared import Nnet3Options, with_ivectors
from bridge.cli.standing_in import USE_GPU_HELP, open_forwarder
from bridge.cli.streaming import read_inputs, write_outputs
from bridge.decode.decoder import open_decoder, spooled_graphs
from bridge.engine.request import Output, Utterance
from bridge.errors import InputError
from bridge.kaldi.options import option, parse_command_line
from bridge.kaldi.readers import RandomAccessTable
from bridge.kaldi.streams import reserve_stdout
from bridge.model.source import open_source

log = logging.getLogger(__name__)

USAGE = """Generate lattices with an nnet3 or ONNX model and Kaldi's latgen-faster-mapped.
Usage: nnet3-latgen-faster [options] <model-in> <fst-in|fsts-rspecifier> <features-rspecifier> \
<lattice-wspecifier> [ <words-wspecifier> [<alignments-wspecifier>] ]
e.g.: nnet3-latgen-faster --frame-subsampling-factor=3 --acoustic-scale=1.0 final.mdl HCLG.fst \
scp:feats.scp ark:lat.ark
"""
_NO_SCORES = np.empty((0, 0), np.float32)


@dataclass
class DecoderOptions:
    """These go to the decoder, which is therefore the one place where the acoustic scale is applied."""

    acoustic_scale: float = option(0.1, "Scale on the log-likelihoods")
    allow_partial: bool = option(False, "Give a lattice even if no final state is reached")
    beam: float = option(16.0, "Decoding beam")
    beam_delta: float = option(0.5, "Slack on the beam when --max-active applies")
    delta: float = option(2.0**-10, "Tolerance in determinization")
    determinize_lattice: bool = option(True, "Keep only the best pdf sequence for each word sequence")
    hash_ratio: float = option(2.0, "Size of the decoder's hash, against its active states")
    lattice_beam: float = option(10.0, "Lattice beam")
    max_active: int = option(2**31 - 1, "Most active states")
    max_mem: int = option(50_000_000, "Rough limit on memory in determinization")
    memory_pool_links_block_size: int = option(256, "Allocation unit for links")
    memory_pool_tokens_block_size: int = option(256, "Allocation unit for tokens")
    min_active: int = option(200, "Fewest active states")
    minimize: bool = option(False, "Push and minimize after determinization")
    phone_determinize: bool = option(True, "First determinize on phones and words")
    prune_interval: int = option(25, "Frames between prunings of tokens")
    word_determinize: bool = option(True, "Then determinize on words")
    word_symbol_table: str = option("", "Symbol table, for logging each transcript")
    num_threads: int = option(1, "Decoding threads")
    num_threads_total: int = option(0, "Decoding threads, with those that only wait to write")


@dataclass
class Arguments(Nnet3Options, DecoderOptions):
    use_gpu: str = option("no", USE_GPU_HELP, ours=True)
    transition_model: str = option("", "A .mdl file; needed if the model is not one", ours=True)


@dataclass
class BatchArguments(Arguments):
    use_gpu: str = option("optional", USE_GPU_HELP)


def run(argv: list[str]) -> None:
    reserve_stdout()
    cls = BatchArguments if argv[0].endswith("-batch") else Arguments
    args, (model, graph, rspecifier, *outputs) = parse_command_line(cls, USAGE, argv, range(4, 7))
    if args.threads == 1:  # the job has been given as many cores as it has decoding threads
        args.threads = max(args.num_threads, 1)
    with ExitStack() as stack:
        source = stack.enter_context(open_source(model))
        if not args.transition_model and not source.network.has_transition_model:
            raise InputError(f"{model} has no transition model: name a .mdl file with --transition-model=")
        options = args.nnet3_request(use_priors=True, acoustic_scale=1.0, no_softmax=source.origin != "nnet3")
        forwarder = stack.enter_context(open_forwarder(argv, args, source, options))
        if re.match(r"([a-z]+,)*(ark|scp)(,[a-z]+)*:", graph):
            if forwarder.sample_rate:
                raise InputError("a table of graphs needs a model that takes features")
            graph, keys = stack.enter_context(spooled_graphs(graph))
            inputs = _look_up(keys, rspecifier)
        else:
            inputs = read_inputs(rspecifier, args, forwarder)
        program = "latgen-faster-mapped" + "-parallel" * (args.num_threads > 1)
        before = [*_decoder_options(args), args.transition_model or source.network.share(), graph]
        write = stack.enter_context(open_decoder(program, before, outputs))

        # The decoder gets an empty matrix for a skipped utterance, so it counts it and never reads ahead.
        order: deque[tuple[str, bool]] = deque()

        def write_one(output: Output) -> None:
            while (entry := order.popleft())[1]:
                write(entry[0], _NO_SCORES)
            write.rows(output.key, output.shape, output.blocks)

        write_outputs(
            forwarder, with_ivectors(inputs, args, lambda *entry: order.append(entry)), options, args, write_one
        )
        for key, _ in order:
            write(key, _NO_SCORES)


def _decoder_options(args: Arguments) -> list[str]:
    """Only what differs from the defaults, since older Kaldis lack some of the options."""
    names = [field.name for field in dataclasses.fields(DecoderOptions) if getattr(args, field.name) != field.default]
    names = [name for name in names if args.num_threads > 1 or not name.startswith("num_threads")]
    return ["--print-args=false", f"--verbose={args.verbose}"] + [
        f"--{name.replace('_', '-')}={getattr(args, name)}" for name in names
    ]


def _look_up(keys: Iterable[str], rspecifier: str) -> Iterator[Utterance]:
    with RandomAccessTable(rspecifier) as table:
        for key in keys:
            if (features := table.get(key)) is None:
                log.warning("Not decoding utterance %s because no features available.", key)
            yield Utterance(key, _NO_SCORES if features is None else features.astype(np.float32, copy=False))
