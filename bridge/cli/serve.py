"""`kaldi-bridge serve`."""

import os
import shlex
import time
from contextlib import ExitStack, suppress

from bridge.cli.arguments import add_device_arguments, make_parser
from bridge.engine.local import Engine
from bridge.errors import InputError
from bridge.kaldi.streams import real_stdout, reserve_stdout
from bridge.model.device import choose_device
from bridge.model.experiment import model_files
from bridge.model.source import open_source
from bridge.rpc.address import ENVIRONMENT_VARIABLE, default_address, parse_address
from bridge.rpc.listening import is_local
from bridge.rpc.server import serving


def run(argv: list[str]) -> None:
    parser = make_parser("serve", "kaldi-bridge serve exp/dnn &   # then run the line that it prints")
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a model file or a Kaldi experiment folder"
    )
    parser.add_argument("--listen", metavar="ADDR", help="unix:PATH or HOST:PORT (default: a private socket)")
    parser.add_argument("--feature-transform", metavar="FILE", help="put this in front of every model")
    parser.add_argument("--insecure", action="store_true", help="allow an address that other hosts can reach")
    add_device_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:])

    address = parse_address(args.listen) if args.listen else default_address()
    if not args.insecure and not is_local(address):
        raise InputError(
            f"anyone who can reach {address} could use the server: say --insecure to accept that"
        )
    reserve_stdout()
    with ExitStack() as stack:
        sources = [
            stack.enter_context(open_source(*model_files(model, args.feature_transform)))
            for model in args.models
        ]
        engine = stack.enter_context(Engine(choose_device(args.device), args.threads))
        address = stack.enter_context(serving(engine, sources, address))
        with suppress(KeyboardInterrupt, SystemExit):
            line = f"export {ENVIRONMENT_VARIABLE}={shlex.quote(str(address))}\n"
            os.write(real_stdout(), os.fsencode(line))
            while True:
                time.sleep(0.2)  # a signal that lands on another thread is handled only when this one wakes
