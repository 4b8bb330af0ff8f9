"""`kaldi-bridge transcribe`."""

import argparse
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from bridge.allocator import reuse_message_memory
from bridge.audio.headerless import HEADERLESS
from bridge.audio.packets import Pause
from bridge.cli.arguments import make_parser, positive
from bridge.cli.device_arguments import add_resource_arguments, resources_from
from bridge.cli.live_source import LiveSource
from bridge.cli.server_arguments import add_access_arguments, connect
from bridge.cli.system_arguments import add_system_arguments, overrides_from
from bridge.errors import InputError, error_context
from bridge.files import open_bytes
from bridge.kaldi.log import log_only_faults
from bridge.kaldi.text import to_bytes
from bridge.model.device import choose_precision
from bridge.rpc.address import ENVIRONMENT_VARIABLE
from bridge.system.discovery import DecodeOverrides
from bridge.system.endpoints import ENDPOINT_OPTIONS
from bridge.system.setup import ALIGNMENT_FILES
from bridge.transcribe.batch import transcribe_files
from bridge.transcribe.inputs import Input, find_inputs
from bridge.transcribe.result_folder import ResultFolder
from bridge.transcripts.formats import FORMATS, SUBTITLES, Formatter
from bridge.transcripts.phrase_lists import read_phrases
from bridge.transcripts.request import Advance, Request
from bridge.transcripts.transcript import Transcript

log = logging.getLogger(__name__)

_FILES_ON_A_SERVER = 8


class _Recognition(NamedTuple):
    """What this process and a server both offer."""

    file: Callable[[Path, Request, Advance], list[Transcript]]
    stream: Callable[[Iterable[bytes | Pause], int, Request], Iterator[Transcript]]
    threads: int
    identify: Callable[[], str]
    """Gives text that changes whenever the system does."""


def run(argv: list[str]) -> None:
    args, endpoint = _parse(argv[1:])
    if args.quiet:
        log_only_faults()
    reuse_message_memory()
    inputs = [Input(args.audio[0], args.audio[0].stem)] if args.live else find_inputs(args.audio)
    if args.format in SUBTITLES and len(inputs) > 1 and not args.output_dir:
        raise InputError(f"subtitles are for one recording, and there are {len(inputs)}: expected --output-dir DIR")
    with ExitStack() as stack:
        phrases = read_phrases(args.phrases) if args.phrases else ()
        request = Request(
            phrases, args.nbest, endpoint=endpoint, split_channels=args.split_channels, headerless=args.headerless
        )
        recognition = _on_server(args, stack) if args.server or not args.model else _in_process(args, request, stack)
        if args.live:
            _run_live(args, recognition, inputs[0], request)
        else:
            _run_files(args, recognition, inputs, request)


def _run_live(args: argparse.Namespace, recognition: _Recognition, audio: Input, request: Request) -> None:
    formatter = Formatter(args.format)
    _print(formatter.header)
    with error_context(str(audio.path)), open_bytes(audio.path) as file, LiveSource(file.fileno()) as source:
        for transcript in recognition.stream(source.packets(), args.rate, request):
            _print(formatter.lines(audio.key, [transcript]))


def _run_files(args: argparse.Namespace, recognition: _Recognition, inputs: list[Input], request: Request) -> None:
    folder = None
    if args.output_dir:
        settings = f"{request} {recognition.identify()}"
        folder = ResultFolder(args.output_dir, FORMATS[args.format], settings)
        distinct = {audio.key: audio for audio in inputs}.values()
        if len(inputs := [audio for audio in distinct if not folder.is_current(audio)]) < len(distinct):
            log.info("%d of %d results are up to date", len(distinct) - len(inputs), len(distinct))

    def transcribe(audio: Input, advance: Advance) -> list[Transcript]:
        if folder:
            folder.require_free(audio)
        return recognition.file(audio.path, request, advance)

    results = transcribe_files(transcribe, inputs, recognition.threads, in_order=not folder, is_quiet=args.quiet)
    with closing(results):
        for audio, transcripts in results:
            formatter = Formatter(args.format, split_channels=args.split_channels)
            lines = [*formatter.header, *formatter.lines(audio.key, transcripts)]
            if folder:
                folder.write(audio, _joined(lines))
            else:
                _print(lines)


def _in_process(args: argparse.Namespace, request: Request, stack: ExitStack) -> _Recognition:
    from bridge.recognition.stream import POLICIES, Stream
    from bridge.recognition.transcription import transcribe_file, transcribe_live
    from bridge.system.system import System

    system = System.open(args.model, overrides_from(args), resources_from(args), stack)
    if request.phrases:  # a list that the system cannot hear is refused once, and not for each file
        with error_context(f"--phrases {args.phrases}"):
            Stream(system, system.features.rate, Request(request.phrases), POLICIES["transcribe"]).close()
    if args.format != "text" and not system.has_word_times:
        raise InputError(f"--format {args.format} needs word times: the graph has no {' or '.join(ALIGNMENT_FILES)}")
    file, stream = functools.partial(transcribe_file, system), functools.partial(transcribe_live, system)
    return _Recognition(file, stream, system.threads, system.identify)


def _on_server(args: argparse.Namespace, stack: ExitStack) -> _Recognition:
    if overrides_from(args) != DecodeOverrides() or args.precision:
        raise InputError("a server uses its own graph, features, beams and precision: give those options to `serve`")
    recognizer = stack.enter_context(connect(args.server, args)).recognizer(
        args.model and str(args.model), precision=choose_precision(None) or "", is_one_job=True
    )
    return _Recognition(
        lambda path, request, _: recognizer.transcribe_file(path, request),
        recognizer.transcribe_live,
        args.threads or _FILES_ON_A_SERVER,
        recognizer.identify,
    )


def _parse(words: list[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """The arguments, and the endpoint options apart from them."""
    parser = make_parser("transcribe", "kaldi-bridge transcribe --model vosk-model-br-0.8 talk.mp3 --format srt")
    add_system_arguments(parser, needs_model=False)
    add = parser.add_argument
    add("audio", nargs="+", type=Path, metavar="AUDIO", help="audio or video files, or folders of them; - for stdin")
    add("--format", choices=FORMATS, default="text", help="default: a `KEY words` line a file")
    add("--output-dir", type=Path, metavar="DIR", help="write a file for each, unless it is up to date")
    add("--quiet", action="store_true", help="show no progress, and log only warnings and errors")
    add(
        "--headerless", choices=HEADERLESS, default="", help="what audio with no header is (default: its file's ending)"
    )
    add("--phrases", type=Path, metavar="FILE", help="hear only these, one a line; other speech is the unknown word")
    add("--nbest", type=positive(int), default=0, metavar="N", help="with --format json, up to N alternatives")
    add("--split-channels", action="store_true", help="a transcript for each channel, not of their mix")
    add("--server", metavar="ADDR[,ADDR]", help=f"recognise there (without --model, default: ${ENVIRONMENT_VARIABLE})")
    add = parser.add_argument_group(
        "live; also Kaldi's options such as --endpoint.rule2.min-trailing-silence=0.3"
    ).add_argument
    add("--live", action="store_true", help="AUDIO is 16-bit samples, raw or as WAV; give each utterance as it ends")
    add("--rate", type=positive(int), metavar="HZ", help="the rate of those samples")
    for name in ENDPOINT_OPTIONS:
        add(f"--{name}", dest=name, help=argparse.SUPPRESS)
    add_resource_arguments(parser)
    add_access_arguments(parser)
    args = parser.parse_intermixed_args(words)
    endpoint = {name: value for name in ENDPOINT_OPTIONS if (value := getattr(args, name)) is not None}
    if not (args.model or args.server or os.environ.get(ENVIRONMENT_VARIABLE)):
        parser.error("expected --model or --server")
    if args.live and (
        not args.rate or len(args.audio) > 1 or args.split_channels or args.output_dir or args.headerless
    ):
        parser.error(
            "--live takes --rate HZ and one source of 16-bit samples, such as - for stdin, and writes to stdout"
        )
    if args.nbest and args.format != "json":
        parser.error("--nbest needs --format json")
    if not args.live and (args.rate or endpoint):
        parser.error("--rate and the endpoint options need --live")
    return args, endpoint


def _joined(lines: Iterable[str]) -> bytes:
    return to_bytes("".join(f"{line}\n" for line in lines))


def _print(lines: Iterable[str]) -> None:
    sys.stdout.buffer.write(_joined(lines))
    sys.stdout.buffer.flush()
