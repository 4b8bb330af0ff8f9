"""Decide how many processes a server has."""

from collections.abc import Collection

from bridge.errors import InputError
from bridge.model.cuda_driver import Driver
from bridge.model.device import NoGpuError
from bridge.server.served_model import ModelOrigin

WORKER_THREADS = 4
"""A worker may use more than its own core, for when few of them have work."""

# One process fills this many cores, with larger batches and less memory than several would have.
_CORES_OF_ONE = 2


def count_workers(asked: int, device: str, cores: int, models: Collection[ModelOrigin]) -> int:
    """The number that was `asked` for or, if that is 0, one a core for a CPU that recognises speech.

    Scores alone take little of Python's lock, and a GPU wants all of the work in its batches.
    """
    pipe = next((origin.model for origin in models if not origin.is_on_disk), None)
    if asked > 1 and device not in ("auto", "cpu"):
        raise InputError(f"--workers is for the CPU: expected no --device {device} with it")
    if asked > 1 and pipe:
        raise InputError(f"{pipe}: expected a file or a folder, which each of the --workers can read")
    if asked or pipe or cores <= _CORES_OF_ONE or not any(origin.has_graph for origin in models):
        return asked or 1
    return cores if device == "cpu" or (device == "auto" and not _has_gpu()) else 1


def _has_gpu() -> bool:
    try:
        return Driver().gpu_count > 0
    except NoGpuError:
        return False
