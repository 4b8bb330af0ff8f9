"""The way from an input table through a model to an output, for the commands with Kaldi's names."""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from bridge.cli.standing_in import BridgeOptions
from bridge.engine.profile import Profile
from bridge.engine.request import Forwarder, Matrix, Options, Output, Utterance
from bridge.errors import InputError, naming
from bridge.kaldi.readers import view_matrices
from bridge.kaldi.specifiers import parse_rspecifier, parse_wspecifier, split_offset
from bridge.kaldi.streams import file_of, is_file_name, open_input, open_output, write_all
from bridge.kaldi.text import numbered_lines, split_key, to_bytes

log = logging.getLogger(__name__)


def read_inputs(rspecifier: str, args: BridgeOptions, forwarder: Forwarder) -> Iterator[Utterance]:
    """Features, or recordings if that is what the model takes."""
    if forwarder.sample_rate:
        from bridge.kaldi.waves import read_waves

        waves = read_waves(rspecifier, args.segments)
        return (Utterance(key, wave.samples, sample_rate=wave.rate) for key, wave in waves)
    if args.segments:
        raise InputError("--segments needs a model that takes a waveform")
    return (Utterance(key, features) for key, features in view_matrices(rspecifier))


def write_outputs(
    forwarder: Forwarder,
    utterances: Iterable[Utterance],
    options: Options,
    args: BridgeOptions,
    write: Callable[[Output], None],
) -> None:
    """Run the model and `write` each output, with what --greedy-path and --profile ask for."""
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
        for output in stack.enter_context(closing(forwarder.stream(profile.reading(utterances), options, profile))):
            write(replace(output, blocks=watched(output.blocks)))
            if greedy:
                write_all(greedy, to_bytes(f"{output.key} {' '.join(map(str, best))}\n"))
                best.clear()
    if args.profile:
        log.info("Profile: %s", profile)


def check_tables(rspecifier: str, wspecifier: str) -> None:
    """Refuse, before the output is emptied, a missing input or one that is, or points into, the output."""
    table, spec = parse_rspecifier(rspecifier), parse_wspecifier(wspecifier)
    if not is_file_name(source := table.rxfilename):
        return
    if not (path := Path(split_offset(source)[0])).exists():
        raise InputError(f"{source}: No such file or directory")
    names = filter(None, [spec.archive, spec.script] if spec.archive is not None else [])
    outputs = [name for name in names if is_file_name(name) and Path(name).is_file()]
    if not outputs or not path.is_file():  # a FIFO can be read only once
        return

    @functools.cache  # most entries share a few archives
    def refuse_output(file: str | None) -> None:
        for name in outputs:
            if file and os.path.isfile(file) and os.path.samefile(file, name):
                raise InputError(f"{name} is both the input and the output: expected another name")

    refuse_output(str(path))
    if table.is_script:
        with naming(source), open_input(source) as stream:
            for _, line in numbered_lines(stream):
                key, location = split_key(line)
                with naming(f"key {key}"):
                    refuse_output(file_of(location))
