"""`kaldi-bridge serve`."""

import argparse
import logging
import os
import shlex
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

from bridge.allocator import reuse_message_memory
from bridge.cli.arguments import make_parser
from bridge.cli.resources import add_resource_arguments, resources_from
from bridge.engine.engine import Engine
from bridge.engine.request import Options
from bridge.errors import InputError
from bridge.kaldi.streams import real_stdout, reserve_stdout
from bridge.model.folder import ModelFiles
from bridge.model.source import open_source
from bridge.rpc.address import ENVIRONMENT_VARIABLE, Address, TcpAddress, default_address, parse_address
from bridge.rpc.metrics import exporting
from bridge.rpc.security import TOKEN_VARIABLE, Access, is_local
from bridge.rpc.server import Running, serving

log = logging.getLogger(__name__)


def run(argv: list[str]) -> None:
    args = _parser().parse_intermixed_args(argv[1:])
    address = parse_address(args.listen) if args.listen else default_address()
    access = Access.require(address, args.token_file, args.tls_cert, args.tls_key, insecure=args.insecure)
    metrics = _metrics_address(args.metrics, args.insecure) if args.metrics else None
    reserve_stdout()
    with ExitStack() as stack:
        sources = {}
        for model in args.models:
            files = ModelFiles.find(model, args.feature_transform)
            source = stack.enter_context(open_source(files.network, files.transform))
            if source.network.format == "nnet3":  # a request for another subsampling has it read again
                source.network.keep_copy(stack)
            sources[source] = Options(frame_subsampling_factor=files.subsampling)
        engine = stack.enter_context(Engine(resources_from(args)))
        server = stack.enter_context(serving(engine, sources, address, access, logging.INFO))
        reuse_message_memory()
        if metrics:
            log.info("Metrics are at http://%s/metrics", stack.enter_context(exporting(server.service.status, metrics)))
        _serve_until_signalled(server, args.drain_seconds)


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("serve", "kaldi-bridge serve exp/chain &   # then run the export line that it prints")
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a model file or a Kaldi experiment folder")
    add("--listen", metavar="ADDR", help="unix:PATH or HOST:PORT (default: a socket that only you can open)")
    add("--feature-transform", metavar="FILE", help="put this in front of every model")
    add("--metrics", metavar="[HOST:]PORT", help="answer Prometheus there (default host: 127.0.0.1)")
    add("--drain-seconds", type=float, default=30, metavar="S", help="after SIGTERM, time for open streams (30)")
    add_resource_arguments(parser)
    add = parser.add_argument_group("access; beyond loopback, the first three or the last are needed").add_argument
    add("--tls-cert", type=Path, metavar="FILE", help="the server's certificate chain, PEM")
    add("--tls-key", type=Path, metavar="FILE", help="its private key, PEM")
    add("--token-file", type=Path, metavar="FILE", help=f"the clients' shared secret (or ${TOKEN_VARIABLE})")
    add("--insecure", action="store_true", help="let other users and hosts in without TLS or a token")
    return parser


def _metrics_address(text: str, insecure: bool) -> TcpAddress:
    address = parse_address(f"127.0.0.1:{text}" if text.isdigit() else text)
    if not isinstance(address, TcpAddress) or not (insecure or is_local(address)):
        raise InputError(f"--metrics {text}: expected a loopback port, or --insecure, since metrics need no token")
    return address


def _serve_until_signalled(server: Running, drain_seconds: float) -> None:
    """The first signal drains, and a second ends the drain."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    line = f"export {ENVIRONMENT_VARIABLE}={shlex.quote(str(_for_clients(server.address)))}\n"
    os.write(real_stdout(), os.fsencode(line))
    # A signal that lands on another thread is handled only when this one wakes.
    while not signals:
        time.sleep(0.1)
    log.info("Draining %d open streams, for at most %g s", server.service.status().open_streams, drain_seconds)
    stopped = server.stop(drain_seconds)
    while len(signals) < 2 and not stopped.wait(0.1):
        pass
    status = server.service.status()
    log.info("Stopped, after %d utterances and %d frames", status.utterances, status.frames)


def _for_clients(address: Address) -> Address:
    if isinstance(address, TcpAddress) and address.host in ("0.0.0.0", "::"):
        return TcpAddress(socket.gethostname(), address.port)
    return address
