"""The CPU and the GPUs, and the words by which users choose among them."""

import os
import re
from dataclasses import dataclass
from typing import Literal, Self, cast, get_args

from bridge.errors import BridgeError, InputError

Precision = Literal["float32", "tf32", "fp16", "int8"]
PRECISION_VARIABLE = "KALDI_BRIDGE_PRECISION"


@dataclass(frozen=True)
class Device:
    """The CPU or a GPU."""

    gpu: int | None = None

    def __str__(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


CPU = Device()


class NoGpuError(BridgeError):
    """A GPU was asked for and cannot be used."""


@dataclass(frozen=True)
class DeviceChoice:
    """What `--device` says."""

    kind: Literal["auto", "cpu", "cuda", "all", "listed"]
    gpus: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `auto`, `cpu`, `cuda`, `cuda:all`, or one or more of `cuda:N` with commas."""
        if text in ("auto", "cpu", "cuda", "cuda:all"):
            return cls(text.removeprefix("cuda:"))  # type: ignore[arg-type]
        if not re.fullmatch(r"cuda:[0-9]{1,4}(, *(cuda:)?[0-9]{1,4})*", text):
            raise InputError(f"invalid device {text!r}: expected auto, cpu, cuda, cuda:all, cuda:0 or cuda:0,cuda:1")
        return cls("listed", tuple(dict.fromkeys(map(int, re.findall("[0-9]+", text)))))


def choose_precision(given: str | None) -> Precision | None:
    """The `given` precision, else the environment's, if either names one."""
    if (precision := given or os.environ.get(PRECISION_VARIABLE) or None) not in (None, *get_args(Precision)):
        setting = "option --precision" if given else PRECISION_VARIABLE
        raise InputError(f"Invalid {setting}={precision}: expected {', '.join(get_args(Precision))}")
    return cast(Precision | None, precision)
