"""Where a stand-in's network runs: on a server, in this process, or in Kaldi's own program."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from bridge.allocator import reuse_message_memory
from bridge.client.server_choice import ServerChoice
from bridge.dropin.fallback import IS_STANDING_IN, hand_over
from bridge.dropin.options import NetworkOptions
from bridge.errors import InputError, NoProductsError, UnsupportedModelError
from bridge.forward.request import Forwarder, Options
from bridge.model.device import NoGpuError, Precision, choose_precision
from bridge.model.source import ModelSource
from bridge.overwrites import OutputGuard

log = logging.getLogger(__name__)

_DEVICES = {"yes": "cuda", "wait": "cuda", "optional": "auto", "no": "cpu"}


@contextmanager
def open_forwarder(
    argv: Sequence[str], args: NetworkOptions, source: ModelSource, defaults: Options, guard: OutputGuard
) -> Iterator[Forwarder]:
    """What `find_forwarder` gives. A model that only Kaldi can run goes to Kaldi's own program."""
    if args.use_gpu not in _DEVICES:
        raise InputError(f"Invalid option --use-gpu={args.use_gpu}: expected yes, no, optional or wait")
    guard.protect(*source.network.data_files)
    with ExitStack() as stack:
        try:
            forwarder = find_forwarder(stack, args, source, defaults)
        except (UnsupportedModelError, NoGpuError) as error:
            # Recipes say --use-gpu=yes wherever they run, and a Kaldi built without CUDA ignores it.
            if isinstance(error, NoGpuError) and (not IS_STANDING_IN or source.network.format == "onnx"):
                raise
            hand_over(argv, args, filter(None, [source.network, source.transform]), error)
        yield forwarder


def find_forwarder(stack: ExitStack, args: NetworkOptions, source: ModelSource, defaults: Options) -> Forwarder:
    """The model on the named server, else in this process. Each path imports only what it needs."""
    precision = choose_precision(args.precision)
    return _on_server(stack, args, source, precision) or _in_process(stack, args, source, defaults, precision)


def _on_server(
    stack: ExitStack, args: NetworkOptions, source: ModelSource, precision: Precision | None
) -> Forwarder | None:
    wait_seconds = args.server_wait if args.server_wait >= 0 else None
    access = args.tls_ca, args.token_file, args.insecure
    if not (
        model := ServerChoice(args.server, precision, *access, wait_seconds, args.shared_memory).find(source, stack)
    ):
        return None
    reuse_message_memory()
    log.info("Running %s on the server at %s, in %s", source.name, model.server.address, model.info.precision)
    return model


def _in_process(
    stack: ExitStack, args: NetworkOptions, source: ModelSource, defaults: Options, precision: Precision | None
) -> Forwarder:
    from bridge.engine.engine import EngineResources
    from bridge.engine.local_model import LocalModel

    device, waits = _DEVICES[args.use_gpu], args.use_gpu == "wait"
    resources = EngineResources(
        device, args.threads, args.batch_frames, precision or "float32", waits=waits, owns_process=True
    )
    try:
        model = LocalModel.alone(resources, source, defaults, stack)
    except NoProductsError:
        if args.precision:
            raise
        # The environment's precision is for the acoustic model, not for the splices that a recipe also runs.
        return _in_process(stack, args, source, defaults, None)
    log.info("Running %s in this process, on %s, in %s", source.name, model.device, model.engine.precision)
    return model
