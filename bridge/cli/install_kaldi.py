"""`kaldi-bridge install-kaldi`."""

from pathlib import Path

from bridge.cli.arguments import make_parser
from bridge.kaldi.install import install_kaldi


def run(argv: list[str]) -> None:
    parser = make_parser("install-kaldi", "kaldi-bridge install-kaldi ~/kaldi && export KALDI_PATH=~/kaldi")
    parser.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder; programs go in DIR/bin")
    install_kaldi(parser.parse_args(argv[1:]).folder)
