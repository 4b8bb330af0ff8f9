"""What the commands with Kaldi's names share: where the model runs, and when Kaldi's own program must."""

import logging
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NoReturn

from bridge.engine.request import Forwarder
from bridge.errors import InputError, UnknownModelError, UnsupportedModelError
from bridge.kaldi.options import StandardOptions, option
from bridge.kaldi.specifiers import parse_rspecifier, parse_wspecifier
from bridge.kaldi.streams import is_file_name, real_stdout
from bridge.model.device import choose_device
from bridge.model.source import ModelSource
from bridge.rpc.address import ENVIRONMENT_VARIABLE

log = logging.getLogger(__name__)

_DEVICES = {"yes": "cuda", "wait": "cuda", "optional": "auto", "no": "cpu"}


@dataclass
class BridgeOptions(StandardOptions):
    """The options that Kaldi's programs lack."""

    server: str | None = option(None, f"unix:PATH or HOST:PORT; if not given, ${ENVIRONMENT_VARIABLE}")
    threads: int = option(1, "Threads for inference in this process; 0 for every usable core")


@contextmanager
def open_forwarder(source: ModelSource, options: BridgeOptions, use_gpu: str) -> Iterator[Forwarder]:
    """The model on the named server, else in this process. Each path imports only what it needs."""
    if use_gpu not in _DEVICES:
        raise InputError(f"Invalid option --use-gpu={use_gpu}: expected yes, no, optional or wait")
    address = os.environ.get(ENVIRONMENT_VARIABLE) if options.server is None else options.server
    with ExitStack() as stack:
        forwarder: Forwarder | None = None
        if address:
            from bridge.rpc.client import Client

            try:
                forwarder = stack.enter_context(Client(address)).find(source)
                log.info("Running %s on the server at %s", source.name, address)
            except UnknownModelError as error:
                # Recipes also pass small ad-hoc networks, which no server is expected to hold.
                if options.server:
                    raise
                log.warning("Running in this process, because %s", error)
                stack.close()
        if forwarder is None:
            from bridge.engine.local import Engine, LocalModel

            device = choose_device(_DEVICES[use_gpu], wait=use_gpu == "wait")
            engine = stack.enter_context(Engine(device, options.threads))
            forwarder = LocalModel(engine, source)
            log.info("Running %s in this process, on %s", source.name, engine.device)
        yield forwarder


def check_tables(rspecifier: str, wspecifier: str) -> None:
    """Refuse, before the output is emptied, a missing input or one that is the output."""
    source, spec = parse_rspecifier(rspecifier).rxfilename, parse_wspecifier(wspecifier)
    if not is_file_name(source) or source.rpartition(":")[2].isdigit():
        return
    if not Path(source).exists():
        raise InputError(f"{source}: No such file or directory")
    for name in filter(None, [spec.archive, spec.script] if spec.archive is not None else []):
        if is_file_name(name) and Path(name).is_file() and Path(name).samefile(source):
            raise InputError(f"{name} is both the input and the output: expected another name")


def hand_over(argv: Sequence[str], source: ModelSource, reason: UnsupportedModelError) -> NoReturn:
    """Become Kaldi's own program of the same name, so that the `env` line breaks no recipe."""
    others = [folder for folder in os.get_exec_path() if not Path(folder, "../env.py").exists()]
    program = shutil.which(argv[0], path=os.pathsep.join(others))
    if not program or source.network.format == "onnx":
        raise reason
    log.warning("Handing over to %s, because of %s", program, reason)
    ours = {field.name for field in fields(BridgeOptions)} - {field.name for field in fields(StandardOptions)}
    arguments = [word for word in argv[1:] if _option_name(word) not in ours]
    for file in filter(None, [source.network, source.transform]):
        if not file.path:  # a pipe cannot be read twice
            os.set_inheritable(file.fileno(), True)
            copy = f"/dev/fd/{file.fileno()}"
            arguments = [_replaced(word, file.name, copy) for word in arguments]
    os.dup2(real_stdout(), 1)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, [argv[0], *arguments])


def _option_name(word: str) -> str:
    return word[2:].partition("=")[0].lower().replace("-", "_") if word.startswith("--") else ""


def _replaced(word: str, old: str, new: str) -> str:
    name, equals, value = word.partition("=")
    if word.startswith("--") and value.strip() == old:
        return name + equals + new
    return new if word == old else word
