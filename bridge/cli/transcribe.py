"""`kaldi-bridge transcribe`."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from bridge.allocator import reuse_message_memory
from bridge.asr.files import transcribe_files
from bridge.asr.formats import FORMATS, Formatter
from bridge.asr.setup import ALIGNMENT_FILES
from bridge.asr.transcriber import Transcriber
from bridge.cli.arguments import make_parser
from bridge.cli.device_arguments import add_resource_arguments, resources_from
from bridge.cli.system_arguments import add_system_arguments, overrides_from
from bridge.errors import InputError
from bridge.kaldi.text import to_bytes


def run(argv: list[str]) -> None:
    parser = make_parser("transcribe", "kaldi-bridge transcribe --model vosk-model-br-0.8 talk.mp3 --format srt")
    add_system_arguments(parser)
    parser.add_argument("audio", nargs="+", type=Path, metavar="AUDIO", help="WAV, FLAC, MP3, Ogg...; - for stdin")
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0], help="default: a `KEY words` line a file")
    parser.add_argument("--split-channels", action="store_true", help="a transcript for each channel, not of their mix")
    add_resource_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:])

    reuse_message_memory()
    with ExitStack() as stack:
        transcriber = Transcriber(args.model, overrides_from(args), resources_from(args), stack)
        if args.format != "text" and not transcriber.has_word_times:
            raise InputError(
                f"--format {args.format} needs word times: the graph has no {' or '.join(ALIGNMENT_FILES)}"
            )
        formatter = Formatter(args.format)
        _print(formatter.header)
        results = transcribe_files(transcriber, args.audio, split_channels=args.split_channels)
        for path, transcripts in stack.enter_context(closing(results)):
            for channel, transcript in enumerate(transcripts, 1):
                _print(formatter.lines(path.stem, channel if args.split_channels else None, transcript))


def _print(lines: Iterable[str]) -> None:
    sys.stdout.buffer.writelines(to_bytes(f"{line}\n") for line in lines)
    sys.stdout.buffer.flush()
