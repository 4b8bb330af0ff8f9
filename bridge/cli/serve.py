"""`kaldi-bridge serve`."""

import argparse
import functools
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bridge.allocator import reuse_message_memory
from bridge.cli.arguments import make_parser, positive
from bridge.cli.device_arguments import add_resource_arguments, resources_from
from bridge.cli.system_arguments import add_recognition_arguments, overrides_from
from bridge.cli.worker_arguments import add_worker_argument, count_cores, count_workers, for_worker
from bridge.engine.engine import Engine
from bridge.errors import InputError
from bridge.kaldi.streams import real_stdout, reserve_stdout
from bridge.rpc.address import ENVIRONMENT_VARIABLE, TOKEN_VARIABLE, Address, TcpAddress, default_address, parse_address
from bridge.server.auth import Access, TlsFiles
from bridge.server.lifecycle import RunningServer, note_hangups, serve_until_signalled, serving
from bridge.server.metrics import Monitor, metrics_address
from bridge.server.registry import Registry
from bridge.server.served_model import ModelOrigin, ServedModel, name_models
from bridge.server.workers.supervisor import Supervisor
from bridge.server.workers.team import Team

log = logging.getLogger(__name__)

# One process fills this many cores with speech, with larger batches and less memory than several. Scores alone take
# so little of Python's lock that they need no workers.
_CORES_OF_ONE = 2


def run(argv: list[str]) -> None:
    hangups = note_hangups()
    args = _parser().parse_intermixed_args(argv[1:])
    address = parse_address(args.listen) if args.listen else default_address()
    http_address = _http_address(args.http, args.allow_origin)
    tls = TlsFiles.find(args.tls_cert, args.tls_key, [address, http_address])
    access = Access.require(address, args.token_file, tls, insecure=args.insecure)
    metrics = metrics_address(args.metrics, args.insecure) if args.metrics else None
    origins = {
        name: ModelOrigin(model, args.feature_transform, overrides_from(args))
        for name, model in name_models(args.models).items()
    }
    http_access = http_address and Access.require(http_address, args.token_file, tls, insecure=args.insecure)
    cores, files = count_cores(args), [name for o in origins.values() for name in (o.model, o.transform) if name]
    is_large = cores > _CORES_OF_ONE and any(origin.has_graph for origin in origins.values())
    workers = count_workers(args, cores if is_large else 1, files)
    resources = resources_from(for_worker(args, workers))

    @contextmanager
    def start(team: Team | None, address: Address, http_address: TcpAddress | None) -> Iterator[RunningServer]:
        with ExitStack() as stack:
            http = None
            if http_address and http_access:
                from bridge.server.http.port import HttpPort  # aiohttp is slow to import

                port = HttpPort(
                    http_address, http_access, args.allow_origin, args.http_sample_rate, is_worker=bool(team)
                )
                http = stack.enter_context(port)
            engine = stack.enter_context(Engine(resources))
            loaders = {name: functools.partial(ServedModel.load, engine, origin) for name, origin in origins.items()}
            registry = Registry(engine, loaders)
            with serving(registry, address, access, logging.INFO, args.max_live_streams, http, team) as server:
                reuse_message_memory()
                yield server

    reserve_stdout()
    with ExitStack() as stack:
        supervisor = stack.enter_context(Supervisor(workers, cores, start)) if workers > 1 else None
        monitor = Monitor()
        if metrics:
            log.info("Metrics are at http://%s/metrics", stack.enter_context(monitor.listening(metrics)))
        if supervisor:
            supervisor.start(address, http_address)
        monitor.server = supervisor or stack.enter_context(start(None, address, http_address))
        serve_until_signalled(monitor.server, args.drain_seconds, _announce, hangups)


def _http_address(text: str | None, origins: list[str]) -> TcpAddress | None:
    if not text:
        if origins:
            raise InputError("--allow-origin needs --http")
        return None
    if not isinstance(address := parse_address(f"localhost:{text}" if text.isdigit() else text), TcpAddress):
        raise InputError(f"--http {text}: expected HOST:PORT")
    return address


def _announce(address: Address) -> None:
    os.write(real_stdout(), os.fsencode(f"export {ENVIRONMENT_VARIABLE}={shlex.quote(str(address))}\n"))


def _parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "serve", "kaldi-bridge serve exp/chain &   # then run the export line that it prints; SIGHUP reloads"
    )
    add = parser.add_argument
    add("models", nargs="+", metavar="[NAME=]MODEL", help="a file or folder; one with a graph also recognises speech")
    add("--graph", type=Path, metavar="DIR", help="the graph to recognise speech with (default: each folder's own)")
    add("--max-live-streams", type=positive(int), default=0, metavar="N", help="default: as many as it keeps up with")
    add("--listen", metavar="ADDR", help="unix:PATH or HOST:PORT (default: a socket that only you can open)")
    add("--feature-transform", metavar="FILE", help="put this in front of every model")
    add("--metrics", metavar="[HOST:]PORT", help="for /metrics, /healthz and /readyz (default host: 127.0.0.1)")
    add("--drain-seconds", type=float, default=30, metavar="S", help="after SIGTERM, time for open streams (30)")
    add = parser.add_argument_group(
        "HTTP: vosk-server's WebSocket protocol, OpenAI's transcriptions, and a page"
    ).add_argument
    add("--http", metavar="[HOST:]PORT", help="also answer there; Vosk's port is 2700 (default host: localhost)")
    add(
        "--http-sample-rate", type=positive(int), default=8000, metavar="HZ", help="for a socket that names none (8000)"
    )
    add(
        "--allow-origin", action="append", default=[], metavar="URL", help="let this site's pages call; may be repeated"
    )
    add_resource_arguments(parser)
    add_worker_argument(parser)
    add_recognition_arguments(parser)
    add = parser.add_argument_group("access; beyond loopback, the first three or the last are needed").add_argument
    add("--tls-cert", type=Path, metavar="FILE", help="the server's certificate chain, PEM")
    add("--tls-key", type=Path, metavar="FILE", help="its private key, PEM")
    add("--token-file", type=Path, metavar="FILE", help=f"the clients' shared secret (or ${TOKEN_VARIABLE})")
    add("--insecure", action="store_true", help="let other users and hosts in without TLS or a token")
    return parser
