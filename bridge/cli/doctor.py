"""`kaldi-bridge doctor`."""

import os

from bridge.cli.arguments import make_parser
from bridge.cli.server_arguments import add_access_arguments, connect
from bridge.doctor import diagnose
from bridge.rpc.address import ENVIRONMENT_VARIABLE


def run(argv: list[str]) -> int:
    parser = make_parser("doctor", ". ./path.sh && kaldi-bridge doctor")
    parser.add_argument("--server", metavar="ADDR[,ADDR]", help=f"default: ${ENVIRONMENT_VARIABLE}")
    add_access_arguments(parser)
    args = parser.parse_args(argv[1:])

    findings = diagnose(lambda: connect(args.server, args), bool(args.server or os.environ.get(ENVIRONMENT_VARIABLE)))
    for name, (state, text, remedy) in findings.items():
        print(f"{state:<6}{name:<13}{text}")
        if remedy:
            print(f"{'':<19}remedy: {remedy}")
    return any(finding.state == "FAIL" for finding in findings.values())
