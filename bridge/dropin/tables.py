"""Read a stand-in's input table, and write the network's outputs."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from bridge.dropin.options import NetworkOptions
from bridge.errors import InputError, error_context
from bridge.forward.profile import Profile
from bridge.forward.request import Forwarder, Matrix, Options, Output, Utterance
from bridge.kaldi.readers import view_matrices
from bridge.kaldi.streams import open_output, write_all
from bridge.kaldi.text import to_bytes
from bridge.overwrites import OutputGuard

log = logging.getLogger(__name__)


def read_inputs(rspecifier: str, args: NetworkOptions, forwarder: Forwarder, guard: OutputGuard) -> Iterator[Utterance]:
    """Features, or recordings if that is what the model takes."""
    if forwarder.sample_rate:
        return _read_recordings(rspecifier, args, forwarder.sample_rate)
    if args.segments:
        raise InputError("--segments needs a model that takes a waveform")
    return (Utterance(*record) for record in guard.protect_source(rspecifier, view_matrices(rspecifier)))


def _read_recordings(rspecifier: str, args: NetworkOptions, model_rate: int) -> Iterator[Utterance]:
    from bridge.audio.resampler import Resampler
    from bridge.audio.waves import read_waves

    for key, (samples, rate) in read_waves(rspecifier, args.segments):
        if args.resample and rate != model_rate:
            with error_context(f"utterance {key}"):
                samples, rate = Resampler(rate, model_rate).whole(samples[:, 0]), model_rate
        yield Utterance(key, samples, sample_rate=rate)


def write_outputs(
    forwarder: Forwarder,
    utterances: Iterable[Utterance],
    options: Options,
    args: NetworkOptions,
    write: Callable[[Output], None],
    guard: OutputGuard | None = None,
) -> None:
    """Run the model and `write` each output, with what --greedy-path and --profile ask for.

    `guard` is for a command whose result is those outputs themselves.
    """
    profile = Profile()
    best: list[int] = []

    def watched(blocks: Iterable[Matrix]) -> Iterator[Matrix]:
        for block in blocks:
            if args.greedy_path:
                best.extend(block.argmax(axis=1).tolist())
            start = time.perf_counter()
            yield block
            profile.writing_seconds += time.perf_counter() - start

    with ExitStack() as stack:
        greedy = stack.enter_context(open_output(args.greedy_path)) if args.greedy_path else None
        outputs = stack.enter_context(closing(forwarder.stream(profile.reading(utterances), options, profile)))
        for output in guard.protect_result(outputs) if guard else outputs:
            write(replace(output, blocks=watched(output.blocks)))
            if greedy:
                write_all(greedy, to_bytes(f"{output.key} {' '.join(map(str, best))}\n"))
                best.clear()
    if args.profile:
        log.info("Profile: %s", profile)
