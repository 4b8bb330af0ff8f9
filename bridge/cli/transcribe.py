"""`kaldi-bridge transcribe`."""

import argparse
import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bridge.cli.arguments import make_parser, positive
from bridge.cli.live_source import LiveSource
from bridge.cli.recognisers import Recognition, add_recogniser_arguments, joined, open_recognition, prepare, print_lines
from bridge.cli.worker_arguments import add_worker_argument, count_cores, count_workers, for_worker
from bridge.errors import InputError, error_context
from bridge.files import open_bytes
from bridge.system.endpoints import ENDPOINT_OPTIONS
from bridge.transcribe.batch import transcribe_files
from bridge.transcribe.inputs import Input, find_inputs
from bridge.transcribe.result_folder import ResultFolder
from bridge.transcripts.formats import FORMATS, SUBTITLES, Formatter
from bridge.transcripts.phrase_lists import read_phrases
from bridge.transcripts.request import Advance, Request
from bridge.transcripts.transcript import Transcript

if TYPE_CHECKING:
    from bridge.transcribe.workers import FileWorkers

log = logging.getLogger(__name__)

# One process fills this many cores with files. Another pays for its start once it has this much audio to take.
_CORES_OF_ONE, _BYTES_A_WORKER = 6, 4 << 20


def run(argv: list[str]) -> None:
    args, request = _parse(argv[1:])
    inputs = [Input(args.audio[0], args.audio[0].stem)] if args.live else find_inputs(args.audio)
    if args.format in SUBTITLES and len(inputs) > 1 and not args.output_dir:
        raise InputError(f"subtitles are for one recording, and there are {len(inputs)}: expected --output-dir DIR")
    with ExitStack() as stack:
        if workers := _start_workers(args, request, inputs):
            stack.callback(workers.close)
        recognition = open_recognition(for_worker(args, workers.count if workers else 1), request, stack)
        if workers:
            recognition = recognition._replace(file=workers.transcribe, threads=2 * workers.count)
        if args.live:
            _run_live(args, recognition, inputs[0], request)
        else:
            _run_files(args, recognition, inputs, request)


def _start_workers(args: argparse.Namespace, request: Request, inputs: list[Input]) -> "FileWorkers | None":
    """Processes for the files, if they were asked for or if there are enough cores and audio for them to pay."""
    if args.live or args.server or not args.model:
        if args.workers > 1:
            raise InputError("--workers is for files and a --model: a server has its own, and a stream needs none")
        return None
    useful, files = 1, [str(audio.path) for audio in inputs]
    if (cores := count_cores(args)) > _CORES_OF_ONE:
        useful = min(cores, len(files), sum(map(os.path.getsize, filter(os.path.isfile, files))) // _BYTES_A_WORKER)
    pipes = [name for name in files if name == "-" or Path(name).is_fifo()]
    model_files = [str(path) for path in (args.model, args.feature_transform) if path]
    if (count := count_workers(args, useful, [*model_files, *pipes])) == 1:
        return None
    from bridge.transcribe.workers import FileWorkers  # multiprocessing is slow to import

    return FileWorkers(count, lambda stack: open_recognition(for_worker(args, count), request, stack).file)


def _run_live(args: argparse.Namespace, recognition: Recognition, audio: Input, request: Request) -> None:
    formatter = Formatter(args.format)
    print_lines(formatter.header)
    with error_context(str(audio.path)), open_bytes(audio.path) as file, LiveSource(file.fileno()) as source:
        for transcript in recognition.stream(source.packets(), args.rate, request):
            print_lines(formatter.lines(audio.key, [transcript]))


def _run_files(args: argparse.Namespace, recognition: Recognition, inputs: list[Input], request: Request) -> None:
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
                folder.write(audio, joined(lines))
            else:
                print_lines(lines)


def _parse(words: list[str]) -> tuple[argparse.Namespace, Request]:
    """The arguments, and what they ask for."""
    parser = make_parser("transcribe", "kaldi-bridge transcribe --model vosk-model-br-0.8 talk.mp3 --format srt")
    add = parser.add_argument
    add("audio", nargs="+", type=Path, metavar="AUDIO", help="audio or video files, or folders of them; - for stdin")
    add("--format", choices=FORMATS, default="text", help="default: a `KEY words` line a file")
    add("--output-dir", type=Path, metavar="DIR", help="write a file for each, unless it is up to date")
    add("--phrases", type=Path, metavar="FILE", help="hear only these, one a line; other speech is the unknown word")
    add("--nbest", type=positive(int), default=0, metavar="N", help="with --format json, up to N alternatives")
    add("--split-channels", action="store_true", help="a transcript for each channel, not of their mix")
    add = parser.add_argument_group(
        "live; also Kaldi's options such as --endpoint.rule2.min-trailing-silence=0.3"
    ).add_argument
    add("--live", action="store_true", help="AUDIO is 16-bit samples, raw or as WAV; give each utterance as it ends")
    add("--rate", type=positive(int), metavar="HZ", help="the rate of those samples")
    for name in ENDPOINT_OPTIONS:
        add(f"--{name}", dest=name, help=argparse.SUPPRESS)
    add_recogniser_arguments(parser)
    add_worker_argument(parser)
    args = parser.parse_intermixed_args(words)
    endpoint = {name: value for name in ENDPOINT_OPTIONS if (value := getattr(args, name)) is not None}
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
    request, phrases = prepare(parser, args), read_phrases(args.phrases) if args.phrases else ()
    return args, replace(
        request, phrases=phrases, nbest=args.nbest, endpoint=endpoint, split_channels=args.split_channels
    )
