"""`kaldi-bridge env`. Every job sources path.sh, so this imports little and writes no file."""

import shlex
import sys

from bridge.cli.arguments import make_parser
from bridge.dropin import SHIMS


def run(argv: list[str]) -> None:
    make_parser("env", """echo 'eval "$(kaldi-bridge env)"' >> path.sh""").parse_args(argv[1:])
    print(f"export KALDI_BRIDGE_PYTHON={shlex.quote(sys.executable)};")
    print(f'export PATH={shlex.quote(str(SHIMS))}:"$PATH";')
