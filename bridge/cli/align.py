"""`kaldi-bridge align`."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from bridge.cli.arguments import make_parser
from bridge.cli.recognisers import add_recogniser_arguments, open_recognition, prepare, print_lines
from bridge.errors import error_context
from bridge.transcribe.batch import transcribe_files
from bridge.transcribe.inputs import Input
from bridge.transcripts.formats import FORMATS, TEXT_GRID, Formatter
from bridge.transcripts.phrase_lists import read_text_lines
from bridge.transcripts.request import check_text

log = logging.getLogger(__name__)


def run(argv: list[str]) -> None:
    parser = make_parser("align", "kaldi-bridge align --model vosk-model-br-0.8 --format srt talk.mp3 talk.txt")
    add = parser.add_argument
    add("audio", type=Path, metavar="AUDIO", help="an audio or video file; - for stdin")
    add("text", type=Path, metavar="TEXT", help="its transcript, as people write it")
    add("--format", type=str.lower, choices=[*FORMATS, TEXT_GRID], default="json", help="default: json")
    add_recogniser_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:])
    request, lines = prepare(parser, args), read_text_lines(args.text)
    with error_context(str(args.text)):
        request = replace(request, text=check_text("\n".join(lines)))
    with ExitStack() as stack:
        recognition, formatter = open_recognition(args, request, stack), Formatter(args.format)
        results = transcribe_files(
            lambda audio, advance: recognition.file(audio.path, request, advance),
            [Input(args.audio, args.audio.stem)],
            1,
            in_order=True,
            is_quiet=args.quiet,
        )
        for audio, transcripts in stack.enter_context(closing(results)):
            print_lines([*formatter.header, *formatter.lines(audio.key, transcripts)])
            log.info("Heard %d of the text's %d words", len(transcripts[0].words), len(request.text))
