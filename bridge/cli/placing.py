"""Where `decode` has its model run: on named servers, on a private one, or in each job."""

import argparse
import itertools
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from bridge.cli.connecting import connect
from bridge.cli.resources import resources_from
from bridge.decode.system import System
from bridge.engine.engine import Engine
from bridge.engine.request import Options
from bridge.errors import InputError, UnknownModelError
from bridge.files import scratch_folder
from bridge.model.source import ModelSource
from bridge.rpc.address import ENVIRONMENT_VARIABLE, UnixAddress
from bridge.rpc.security import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE
from bridge.rpc.server import serving

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """The options that tell each job where its model runs, and the precision that it has there."""

    options: list[str]
    precision: str
    reservation: Sequence[str] = ()
    """The launcher's options for what each job will use."""


def place_model(stack: ExitStack, args: argparse.Namespace, source: ModelSource, system: System) -> Place:
    """A private server lasts as long as `stack`."""
    leaves_host = bool(args.cmd) and Path(args.cmd[0]).name != "run.pl"
    if address := os.environ.get(ENVIRONMENT_VARIABLE) if args.server is None else args.server:
        try:
            return _on_servers(address, args, source, leaves_host)
        except UnknownModelError as error:
            if args.server:
                raise
            log.warning("Not using $%s, because %s", ENVIRONMENT_VARIABLE, error)
    return _in_jobs(args) if leaves_host else _on_private_server(stack, args, source, system)


def _on_servers(address: str, args: argparse.Namespace, source: ModelSource, leaves_host: bool) -> Place:
    has_token_file = args.token_file or os.environ.get(TOKEN_FILE_VARIABLE)
    if leaves_host and os.environ.get(TOKEN_VARIABLE) and not has_token_file:
        raise InputError(f"a launcher does not pass ${TOKEN_VARIABLE} on to its jobs: use --token-file")
    with connect(address, args) as client:
        precision = client.find(source, args.precision).info.precision
    access = [f"--tls-ca={args.tls_ca or ''}", f"--token-file={args.token_file or ''}", f"--insecure={args.insecure}"]
    return Place([f"--server={address}", f"--precision={precision}", *access], precision)


def _in_jobs(args: argparse.Namespace) -> Place:
    log.info("Jobs on other hosts cannot reach a private server, so each runs the model itself; see --server")
    # A job takes a GPU only if one is reserved for it.
    has_gpu = any(flag == "--gpu" and count != "0" for flag, count in itertools.pairwise(args.cmd))
    if not (use_gpu := {"auto": "optional" if has_gpu else "no", "cpu": "no", "cuda": "yes"}.get(args.device)):
        raise InputError(f"--device {args.device}: expected auto, cpu or cuda, since the launcher picks each job's GPU")
    precision, threads = args.precision or "float32", args.threads or 1
    reservation = ["--num-threads", str(threads)] if threads > 1 else []
    if use_gpu == "yes" and not has_gpu:
        reservation += ["--gpu", "1"]
    resources = [f"--use-gpu={use_gpu}", f"--threads={threads}", f"--batch-frames={args.batch_frames}"]
    return Place(["--server=", *resources, f"--precision={precision}"], precision, reservation)


def _on_private_server(stack: ExitStack, args: argparse.Namespace, source: ModelSource, system: System) -> Place:
    """It is inside this process, so it cannot outlive it; and it never comes back, so jobs do not wait for it."""
    # $TMPDIR may be too long for a socket.
    folder = stack.enter_context(scratch_folder("/tmp"))
    engine = stack.enter_context(Engine(resources_from(args)))
    usual = Options(frame_subsampling_factor=system.subsampling, looped=bool(args.looped))
    server = stack.enter_context(serving(engine, {source: usual}, UnixAddress(Path(folder, "server.sock"))))
    return Place([f"--server={server.address}", "--server-wait=0"], engine.precision)
