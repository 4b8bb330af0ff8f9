"""`--workers`: how many processes `serve` and `transcribe` use, where one cannot fill the cores."""

import argparse
import os

from bridge.cli.arguments import positive
from bridge.errors import InputError
from bridge.model.cores import usable_cores
from bridge.model.cuda_driver import Driver
from bridge.model.device import NoGpuError

# A worker may use more than its own core, for when few of them have work.
_WORKER_THREADS = 4


def add_worker_argument(parser: argparse.ArgumentParser) -> None:
    """Declare --workers."""
    text = "processes, on the CPU (default: as many as recognition gains from; at most one a core)"
    parser.add_argument("--workers", type=positive(int), default=0, metavar="N", help=text)


def count_cores(args: argparse.Namespace) -> int:
    """The cores that all the processes together may use."""
    return min(args.threads, usable_cores()) if args.threads > 0 else usable_cores()


def count_workers(args: argparse.Namespace, useful: int, files: list[str]) -> int:
    """The number that was asked for, or else the `useful` one if it can be had. Each worker must open `files`."""
    pipe = next((name for name in files if not (os.path.isfile(name) or os.path.isdir(name))), None)
    if args.workers > 1 and args.device not in ("auto", "cpu"):
        raise InputError(f"--workers is for the CPU: expected no --device {args.device} with it")
    if args.workers > 1 and pipe:
        raise InputError(f"{pipe}: expected a file or a folder, which each of the --workers can read")
    if args.workers or useful <= 1 or pipe:
        return int(args.workers or 1)
    # A GPU wants all of the work in one process's batches.
    return useful if args.device == "cpu" or (args.device == "auto" and not _has_gpu()) else 1


def for_worker(args: argparse.Namespace, workers: int) -> argparse.Namespace:
    """The arguments of one of that many processes."""
    cores = count_cores(args)
    threads = min(cores, max(_WORKER_THREADS, cores // workers))
    return argparse.Namespace(**vars(args) | {"device": "cpu", "threads": threads}) if workers > 1 else args


def _has_gpu() -> bool:
    try:
        return Driver().gpu_count > 0
    except NoGpuError:
        return False
