"""Where a stand-in's network runs: on a server, in this process, or in Kaldi's own program."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast, get_args

from bridge.allocator import reuse_message_memory
from bridge.client.server_choice import ServerChoice
from bridge.dropin.fallback import IS_STANDING_IN, hand_over
from bridge.dropin.options import NetworkOptions
from bridge.errors import InputError, UnsupportedModelError
from bridge.forward.request import Forwarder, Options
from bridge.model.device import NoGpuError, Precision
from bridge.model.source import ModelSource
from bridge.overwrites import OutputGuard

log = logging.getLogger(__name__)

_DEVICES = {"yes": "cuda", "wait": "cuda", "optional": "auto", "no": "cpu"}


@contextmanager
def open_forwarder(
    argv: Sequence[str], args: NetworkOptions, source: ModelSource, defaults: Options, guard: OutputGuard
) -> Iterator[Forwarder]:
    """The model on the named server, else in this process. Each path imports only what it needs."""
    if args.use_gpu not in _DEVICES:
        raise InputError(f"Invalid option --use-gpu={args.use_gpu}: expected yes, no, optional or wait")
    if args.precision not in ("", *get_args(Precision)):
        raise InputError(f"Invalid option --precision={args.precision}: expected {', '.join(get_args(Precision))}")
    guard.protect(*source.network.data_files)
    with ExitStack() as stack:
        try:
            forwarder = _on_server(stack, args, source) or _in_process(stack, args, source, defaults)
        except (UnsupportedModelError, NoGpuError) as error:
            # Recipes say --use-gpu=yes wherever they run, and a Kaldi built without CUDA ignores it.
            if isinstance(error, NoGpuError) and (not IS_STANDING_IN or source.network.format == "onnx"):
                raise
            hand_over(argv, args, filter(None, [source.network, source.transform]), error)
        yield forwarder


def _on_server(stack: ExitStack, args: NetworkOptions, source: ModelSource) -> Forwarder | None:
    wait_seconds = args.server_wait if args.server_wait >= 0 else None
    access = args.tls_ca, args.token_file, args.insecure
    if not (
        model := ServerChoice(args.server, args.precision, *access, wait_seconds, args.shared_memory).find(
            source, stack
        )
    ):
        return None
    reuse_message_memory()
    log.info("Running %s on the server at %s, in %s", source.name, model.server.address, model.info.precision)
    return model


def _in_process(stack: ExitStack, args: NetworkOptions, source: ModelSource, defaults: Options) -> Forwarder:
    from bridge.engine.engine import EngineResources
    from bridge.engine.local_model import LocalModel

    precision, waits = cast(Precision, args.precision or "float32"), args.use_gpu == "wait"
    resources = EngineResources(
        _DEVICES[args.use_gpu], args.threads, args.batch_frames, precision, waits=waits, owns_process=True
    )
    model = LocalModel.alone(resources, source, defaults, stack)
    log.info("Running %s in this process, on %s", source.name, model.device)
    return model
