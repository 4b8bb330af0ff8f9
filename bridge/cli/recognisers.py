"""What `transcribe` and `align` share: their arguments, and a recogniser in this process or on a server."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bridge.allocator import reuse_message_memory
from bridge.audio.headerless import HEADERLESS
from bridge.audio.packets import Pause
from bridge.cli.device_arguments import add_resource_arguments, resources_from
from bridge.cli.server_arguments import add_access_arguments, connect
from bridge.cli.system_arguments import add_system_arguments, overrides_from
from bridge.errors import InputError, error_context
from bridge.kaldi.log import log_only_faults
from bridge.kaldi.text import to_bytes
from bridge.model.device import choose_precision
from bridge.rpc.address import ENVIRONMENT_VARIABLE
from bridge.system.discovery import DecodeOverrides
from bridge.system.setup import ALIGNMENT_FILES
from bridge.transcripts.request import Advance, Request
from bridge.transcripts.transcript import Transcript
from bridge.transcripts.vocabulary import read_terms

_FILES_ON_A_SERVER = 8


class Recognition(NamedTuple):
    """What this process and a server both offer."""

    file: Callable[[Path, Request, Advance], list[Transcript]]
    stream: Callable[[Iterable[bytes | Pause], int, Request], Iterator[Transcript]]
    threads: int
    identify: Callable[[], str]
    """Gives text that changes whenever the system does."""


def add_recogniser_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the model or server, and the options for any audio."""
    add_system_arguments(parser, needs_model=False)
    add = parser.add_argument
    add("--server", metavar="ADDR[,ADDR]", help=f"recognise there (without --model, default: ${ENVIRONMENT_VARIABLE})")
    add("--vocabulary", type=Path, metavar="FILE", help="your words, one a line; after a tab, what one sounds like")
    add(
        "--headerless", choices=HEADERLESS, default="", help="what audio with no header is (default: its file's ending)"
    )
    add("--quiet", action="store_true", help="show no progress, and log only warnings and errors")
    add_resource_arguments(parser)
    add_access_arguments(parser)


def prepare(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Request:
    """Set the process up by those arguments, and return what they ask for."""
    if not (args.model or args.server or os.environ.get(ENVIRONMENT_VARIABLE)):
        parser.error("expected --model or --server")
    if args.quiet:
        log_only_faults()
    reuse_message_memory()
    return Request(headerless=args.headerless, vocabulary=read_terms(args.vocabulary) if args.vocabulary else ())


def open_recognition(args: argparse.Namespace, request: Request, stack: ExitStack) -> Recognition:
    """The recogniser that the arguments name, until `stack` closes."""
    return _on_server(args, stack) if args.server or not args.model else _in_process(args, request, stack)


def _in_process(args: argparse.Namespace, request: Request, stack: ExitStack) -> Recognition:
    from bridge.recognition.stream import POLICIES, Stream
    from bridge.recognition.transcription import transcribe_file, transcribe_live
    from bridge.system.system import System

    system = System.open(args.model, overrides_from(args), resources_from(args), stack)
    if not request.text and (lists := [f"--{n} {vars(args)[n]}" for n in ("phrases", "vocabulary") if vars(args)[n]]):
        with error_context(" with ".join(lists)):  # one that cannot be heard is refused once, and not for each file
            Stream(system, system.features.rate, replace(request, endpoint={}), POLICIES["transcribe"]).close()
    if args.format != "text" and not system.has_word_times:
        raise InputError(f"--format {args.format} needs word times: the graph has no {' or '.join(ALIGNMENT_FILES)}")

    def file(path: Path, request: Request, advance: Advance) -> list[Transcript]:
        transcripts = transcribe_file(system, path, request, advance)
        if system.token_check:
            system.token_check.check_together()
        return transcripts

    return Recognition(file, functools.partial(transcribe_live, system), system.threads, system.identify)


def _on_server(args: argparse.Namespace, stack: ExitStack) -> Recognition:
    if overrides_from(args) != DecodeOverrides() or args.precision:
        raise InputError("a server uses its own graph, features, beams and precision: give those options to `serve`")
    recognizer = stack.enter_context(connect(args.server, args)).recognizer(
        args.model and str(args.model), precision=choose_precision(None) or "", is_one_job=True
    )
    return Recognition(
        lambda path, request, _: recognizer.transcribe_file(path, request),
        recognizer.transcribe_live,
        args.threads or _FILES_ON_A_SERVER,
        recognizer.identify,
    )


def joined(lines: Iterable[str]) -> bytes:
    """The content of a file with those lines."""
    return to_bytes("".join(f"{line}\n" for line in lines))


def print_lines(lines: Iterable[str]) -> None:
    """Write lines to stdout at once."""
    sys.stdout.buffer.write(joined(lines))
    sys.stdout.buffer.flush()
