"""What the commands with Kaldi's names share: where the model runs, and when Kaldi's own program must."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast, get_args

from bridge.allocator import reuse_message_memory
from bridge.cli.arguments import BATCH_FRAMES_HELP
from bridge.dropin.fallback import IS_STANDING_IN, hand_over
from bridge.engine.request import Forwarder, Options
from bridge.errors import InputError, UnknownModelError, UnsupportedModelError
from bridge.kaldi.options import StandardOptions, option
from bridge.model.device import NoGpuError, Precision, choose_device
from bridge.model.source import ModelSource
from bridge.overwrites import Outputs
from bridge.rpc.address import ENVIRONMENT_VARIABLE

log = logging.getLogger(__name__)

USE_GPU_HELP = "yes|no|optional|wait; with a server, the server's device decides"
_DEVICES = {"yes": "cuda", "wait": "cuda", "optional": "auto", "no": "cpu"}


@dataclass
class BridgeOptions(StandardOptions):
    """The options that all of these commands have."""

    use_gpu: str = option("no", USE_GPU_HELP)
    server: str | None = option(None, f"unix:PATH or HOST:PORT; if not given, ${ENVIRONMENT_VARIABLE}", ours=True)
    threads: int = option(1, "Threads for inference in this process; 0 for every usable core", ours=True)
    batch_frames: int = option(0, BATCH_FRAMES_HELP, ours=True)
    pool: str = option("", "max|average|sum|sqrt-n|first|last, over time, before any log and priors", ours=True)
    pool_stride: int = option(0, "Frames to pool into each row; 0 for one row an utterance", ours=True)
    segments: str = option("", "For a waveform model: a segments file that cuts up the recordings", ours=True)
    greedy_path: str = option("", "A file for each frame's best column, as `key id id ...` lines", ours=True)
    precision: str = option("", "float32|tf32|fp16|int8; if not given, float32 or the server's", ours=True)
    profile: bool = option(False, "Log where the time went", ours=True)
    server_wait: float = option(
        -1.0, "Seconds to wait for a server; if negative, $KALDI_BRIDGE_SERVER_WAIT or 30", ours=True
    )
    shared_memory: bool = option(True, "Take results from a server on this host through shared memory", ours=True)
    tls_ca: str = option("", "The certificate to trust; if not given, $KALDI_BRIDGE_TLS_CA", ours=True)
    token_file: str = option("", "The server's token; if not given, $KALDI_BRIDGE_TOKEN_FILE", ours=True)
    insecure: bool = option(False, "Reach a server on another host without TLS", ours=True)

    def request(self, **others: Any) -> Options:
        """The engine's options: those of the same name here, and `others`."""
        given = {name: value for name, value in vars(self).items() if name in Options.__dataclass_fields__}
        given.update(others, pool=self.pool or None)
        return Options(**given)


@contextmanager
def open_forwarder(
    argv: Sequence[str], args: BridgeOptions, source: ModelSource, usual: Options, guard: Outputs
) -> Iterator[Forwarder]:
    """The model on the named server, else in this process. Each path imports only what it needs."""
    if args.use_gpu not in _DEVICES:
        raise InputError(f"Invalid option --use-gpu={args.use_gpu}: expected yes, no, optional or wait")
    if args.precision not in ("", *get_args(Precision)):
        raise InputError(f"Invalid option --precision={args.precision}: expected {', '.join(get_args(Precision))}")
    guard.protect(*source.network.data_files)
    with ExitStack() as stack:
        try:
            forwarder = _on_server(stack, args, source) or _in_process(stack, args, source, usual)
        except (UnsupportedModelError, NoGpuError) as error:
            # Recipes say --use-gpu=yes wherever they run, and a Kaldi built without CUDA ignores it.
            if isinstance(error, NoGpuError) and (not IS_STANDING_IN or source.network.format == "onnx"):
                raise
            hand_over(argv, args, filter(None, [source.network, source.transform]), error)
        yield forwarder


def _on_server(stack: ExitStack, args: BridgeOptions, source: ModelSource) -> Forwarder | None:
    if not (address := os.environ.get(ENVIRONMENT_VARIABLE) if args.server is None else args.server):
        return None
    from bridge.rpc.client import Client

    client = Client(
        address,
        wait=args.server_wait if args.server_wait >= 0 else None,
        token_file=args.token_file,
        tls_ca=args.tls_ca,
        insecure=args.insecure,
        shared_memory=args.shared_memory,
    )
    try:
        model = stack.enter_context(client).find(source, args.precision)
    except UnknownModelError as error:
        # Recipes also pass small ad-hoc networks, which no server is expected to hold.
        if args.server:
            raise
        log.warning("Running in this process, because %s", error)
        stack.close()
        return None
    reuse_message_memory()
    log.info("Running %s on the server at %s, in %s", source.name, model.server.address, model.info.precision)
    return model


def _in_process(stack: ExitStack, args: BridgeOptions, source: ModelSource, usual: Options) -> Forwarder:
    from bridge.engine.engine import Engine, Resources
    from bridge.engine.local import LocalModel

    device = choose_device(_DEVICES[args.use_gpu], wait=args.use_gpu == "wait")
    precision = cast(Precision, args.precision or "float32")
    engine = stack.enter_context(Engine(Resources(device, args.threads, args.batch_frames, precision)))
    model = LocalModel(engine, source, usual)
    log.info("Running %s in this process, on %s", source.name, engine.device)
    return model
