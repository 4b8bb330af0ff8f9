"""`kaldi-bridge transcribe`."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from bridge.allocator import reuse_message_memory
from bridge.asr.discovery import DecodeOverrides
from bridge.asr.endpoint import ENDPOINT_OPTIONS
from bridge.asr.files import transcribe_files
from bridge.asr.formats import FORMATS, Formatter
from bridge.asr.setup import ALIGNMENT_FILES
from bridge.cli.arguments import make_parser, positive
from bridge.cli.device_arguments import add_resource_arguments, resources_from
from bridge.cli.server_arguments import add_access_arguments, connect
from bridge.cli.system_arguments import add_system_arguments, overrides_from
from bridge.errors import InputError, error_context
from bridge.files import open_bytes
from bridge.forward.phrases import Phrases, read_phrases
from bridge.forward.transcript import Advance, Transcript
from bridge.kaldi.text import to_bytes
from bridge.model.device import choose_precision
from bridge.rpc.address import ENVIRONMENT_VARIABLE

_READ_BYTES = 1 << 16
_FILES_ON_A_SERVER = 8


class _Recognition(NamedTuple):
    """What this process and a server both offer."""

    file: Callable[[Path, bool, Advance], list[Transcript]]
    stream: Callable[[Iterable[bytes], int, Mapping[str, object]], Iterator[Transcript]]
    threads: int


def run(argv: list[str]) -> None:
    args, endpoint = _parse(argv[1:])
    reuse_message_memory()
    with ExitStack() as stack:
        phrases = read_phrases(args.phrases) if args.phrases else None
        recognition = (_on_server if args.server or not args.model else _in_process)(args, phrases, stack)
        formatter = Formatter(args.format)
        _print(formatter.header)
        if args.live:
            with error_context(str(path := args.audio[0])):
                read = functools.partial(os.read, stack.enter_context(open_bytes(path)).fileno(), _READ_BYTES)
            for transcript in recognition.stream(iter(read, b""), args.rate, endpoint):
                _print(formatter.lines(path.stem, None, transcript))
            return
        results = transcribe_files(
            lambda path, advance: recognition.file(path, args.split_channels, advance), args.audio, recognition.threads
        )
        for path, transcripts in stack.enter_context(closing(results)):
            for channel, transcript in enumerate(transcripts, 1):
                _print(formatter.lines(path.stem, channel if args.split_channels else None, transcript))


def _in_process(args: argparse.Namespace, phrases: Phrases | None, stack: ExitStack) -> _Recognition:
    from bridge.asr.live import LiveSystem, live_results
    from bridge.asr.transcriber import Transcriber, transcribe_audio

    transcriber = Transcriber.open(args.model, overrides_from(args), resources_from(args), stack)
    with error_context(f"--phrases {args.phrases}"):
        transcriber = transcriber.with_phrases(phrases)
    if args.format != "text" and not transcriber.has_word_times:
        raise InputError(f"--format {args.format} needs word times: the graph has no {' or '.join(ALIGNMENT_FILES)}")
    return _Recognition(
        functools.partial(transcribe_audio, transcriber),
        lambda *stream: live_results(LiveSystem(transcriber), *stream),
        transcriber.threads,
    )


def _on_server(args: argparse.Namespace, phrases: Phrases | None, stack: ExitStack) -> _Recognition:
    if overrides_from(args) != DecodeOverrides() or args.precision:
        raise InputError("a server uses its own graph, features, beams and precision: give those options to `serve`")
    recognizer = stack.enter_context(connect(args.server, args)).recognizer(
        args.model and str(args.model), precision=choose_precision(None) or "", is_one_job=True
    )
    return _Recognition(
        functools.partial(recognizer.transcribe_file, phrases=phrases or ()),
        functools.partial(recognizer.stream, phrases=phrases),
        args.threads or _FILES_ON_A_SERVER,
    )


def _parse(words: list[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """The arguments, and the endpoint options apart from them."""
    parser = make_parser("transcribe", "kaldi-bridge transcribe --model vosk-model-br-0.8 talk.mp3 --format srt")
    add_system_arguments(parser, needs_model=False)
    add = parser.add_argument
    add("audio", nargs="+", type=Path, metavar="AUDIO", help="WAV, FLAC, MP3, Ogg...; - for stdin")
    add("--format", choices=FORMATS, default=FORMATS[0], help="default: a `KEY words` line a file")
    add("--phrases", type=Path, metavar="FILE", help="hear only these, one a line; other speech is the unknown word")
    add("--split-channels", action="store_true", help="a transcript for each channel, not of their mix")
    add("--server", metavar="ADDR[,ADDR]", help=f"recognise there (without --model, default: ${ENVIRONMENT_VARIABLE})")
    add = parser.add_argument_group(
        "live; also Kaldi's options such as --endpoint.rule2.min-trailing-silence=0.3"
    ).add_argument
    add("--live", action="store_true", help="AUDIO is raw 16-bit mono samples; give each utterance as it ends")
    add("--rate", type=positive(int), metavar="HZ", help="the rate of those samples")
    for name in ENDPOINT_OPTIONS:
        add(f"--{name}", dest=name, help=argparse.SUPPRESS)
    add_resource_arguments(parser)
    add_access_arguments(parser)
    args = parser.parse_intermixed_args(words)
    endpoint = {name: value for name in ENDPOINT_OPTIONS if (value := getattr(args, name)) is not None}
    if not (args.model or args.server or os.environ.get(ENVIRONMENT_VARIABLE)):
        parser.error("expected --model or --server")
    if args.live and (not args.rate or len(args.audio) > 1 or args.split_channels):
        parser.error("--live takes --rate HZ and one mono source, such as - for stdin")
    if not args.live and (args.rate or endpoint):
        parser.error("--rate and the endpoint options need --live")
    return args, endpoint


def _print(lines: Iterable[str]) -> None:
    sys.stdout.buffer.writelines(to_bytes(f"{line}\n") for line in lines)
    sys.stdout.buffer.flush()
