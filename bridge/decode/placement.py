"""Where a decode's jobs run, and where their model does: on named servers, on a private one, or in each job."""

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bridge.client.server_choice import ServerChoice
from bridge.engine.engine import Engine, EngineResources
from bridge.engine.local_model import LocalModel
from bridge.errors import InputError
from bridge.files import scratch_folder
from bridge.forward.request import Options
from bridge.kaldi.text import printable
from bridge.model.cores import usable_cores
from bridge.model.source import ModelSource
from bridge.rpc.address import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, UnixAddress
from bridge.server.lifecycle import serving
from bridge.server.registry import Registry
from bridge.server.served_model import ServedModel
from bridge.system.setup import DecodeSetup

log = logging.getLogger(__name__)

# On the CPU, a copy of a smaller model takes little more memory than a server's client does, and spares the messages.
_MOST_COPIED_BYTES = 32 << 20


@dataclass(frozen=True)
class Compute:
    """The jobs, launcher, servers and device that the user offers a decode."""

    jobs: int
    launcher: Sequence[str]
    """A command such as `slurm.pl --mem 4G`; empty to run the jobs here."""
    servers: ServerChoice
    resources: EngineResources

    @property
    def leaves_host(self) -> bool:
        """Whether the jobs may run on other hosts."""
        return bool(self.launcher) and Path(self.launcher[0]).name != "run.pl"


@dataclass(frozen=True)
class Placement:
    """How a decode's jobs are started, and where they find their model."""

    launcher: Sequence[str]
    """With the options that reserve what each job will use."""
    job_options: Mapping[str, object]
    """They tell each job where its model is."""
    precision: str


def place(compute: Compute, source: ModelSource, setup: DecodeSetup, stack: ExitStack) -> Placement:
    """Choose a placement. A private server lasts as long as `stack`."""
    if placement := _on_servers(compute, source, compute.leaves_host):
        return placement
    if compute.leaves_host:
        return _on_other_hosts(compute)
    engine = stack.enter_context(Engine(compute.resources))
    if engine.gpus or compute.resources.max_seconds or _size(source) > _MOST_COPIED_BYTES:
        return _on_private_server(compute, engine, source, setup, stack)
    return _in_jobs(compute, compute.launcher, "no", max(engine.threads // compute.jobs, 1))


def place_in_jobs(compute: Compute) -> Placement:
    """The placement in which each job runs the model itself, as a live stream's network must."""
    if compute.leaves_host:
        return _on_other_hosts(compute)
    threads = max((compute.resources.threads or usable_cores()) // compute.jobs, 1)
    return _in_jobs(compute, compute.launcher, _use_gpu(compute.resources.device, may_have_gpu=True), threads)


def _use_gpu(device: str, *, may_have_gpu: bool) -> str:
    """A job's --use-gpu."""
    if not (use_gpu := {"auto": "optional" if may_have_gpu else "no", "cpu": "no", "cuda": "yes"}.get(device)):
        raise InputError(f"--device {device}: expected auto, cpu or cuda, since each job or its launcher picks a GPU")
    return use_gpu


def _size(source: ModelSource) -> int:
    files = [source.network, *filter(None, [source.transform])]
    return sum(file.size + sum(path.stat().st_size for path in file.data_files) for file in files)


def _on_servers(compute: Compute, source: ModelSource, leaves_host: bool) -> Placement | None:
    servers = compute.servers
    has_token_file = servers.token_file or os.environ.get(TOKEN_FILE_VARIABLE)
    if servers.address and leaves_host and os.environ.get(TOKEN_VARIABLE) and not has_token_file:
        raise InputError(f"a launcher does not pass ${TOKEN_VARIABLE} on to its jobs: use --token-file")
    with ExitStack() as stack:
        if not (model := servers.find(source, stack)):
            return None
    access = {"tls_ca": servers.tls_ca, "token_file": servers.token_file, "insecure": servers.insecure}
    options = {"server": servers.address, "precision": model.info.precision, **access}
    return Placement(compute.launcher, options, model.info.precision)


def _on_other_hosts(compute: Compute) -> Placement:
    log.info("Jobs on other hosts cannot reach a private server, so each runs the model itself; see --server")
    launcher, resources, device = list(compute.launcher), compute.resources, compute.resources.device
    # A job takes a GPU only if one is reserved for it.
    has_gpu = any(flag == "--gpu" and count != "0" for flag, count in itertools.pairwise(launcher))
    use_gpu = _use_gpu(device, may_have_gpu=has_gpu)
    if (threads := resources.threads or 1) > 1:
        launcher += ["--num-threads", str(threads)]
    if use_gpu == "yes" and not has_gpu:
        launcher += ["--gpu", "1"]
    return _in_jobs(compute, launcher, use_gpu, threads)


def _in_jobs(compute: Compute, launcher: Sequence[str], use_gpu: str, threads: int) -> Placement:
    resources = compute.resources
    options = {"server": "", "use_gpu": use_gpu, "threads": threads, "batch_frames": resources.batch_frames}
    return Placement(launcher, options | {"precision": resources.precision}, resources.precision)


def _on_private_server(
    compute: Compute, engine: Engine, source: ModelSource, setup: DecodeSetup, stack: ExitStack
) -> Placement:
    """Start a server inside this process, which it cannot outlive. It never restarts, so jobs do not wait for it."""
    folder = stack.enter_context(scratch_folder("/tmp"))  # $TMPDIR may be too long for a socket
    defaults = Options(frame_subsampling_factor=setup.subsampling, looped=bool(setup.chunks.get("looped")))
    registry = Registry(engine, {printable(source.name): lambda: ServedModel.of(LocalModel(engine, source, defaults))})
    server = stack.enter_context(serving(registry, UnixAddress(folder / "server.sock")))
    options = {"server": server.address, "server_wait": 0, "precision": engine.precision}
    return Placement(compute.launcher, options, engine.precision)
