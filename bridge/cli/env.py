"""`kaldi-bridge env`. Every job sources path.sh, so this imports little and writes no file."""

import os
import shlex
import sys

from bridge.cli.arguments import make_parser
from bridge.dropin import SHIMS


def run(argv: list[str]) -> None:
    parser = make_parser("env", """echo 'eval "$(kaldi-bridge env)"' >> path.sh""")
    parser.add_argument("--vosk", action="store_true", help="instead, make `import vosk` find bridge.vosk")
    if parser.parse_args(argv[1:]).vosk:
        folder = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "vosk", "path")
        print(f'export PYTHONPATH={shlex.quote(folder)}"${{PYTHONPATH:+:$PYTHONPATH}}";')
        return
    print(f"export KALDI_BRIDGE_PYTHON={shlex.quote(sys.executable)};")
    print(f'export PATH={shlex.quote(str(SHIMS))}:"$PATH";')
