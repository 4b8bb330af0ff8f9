"""Vosk's Python API on our recogniser: `from bridge import vosk`. docs/vosk.md lists the differences."""

import logging
from typing import NoReturn

from bridge.errors import InputError
from bridge.vosk.model import MODEL_DIRS, MODELS_PAGE, Model, SpkModel
from bridge.vosk.recognizer import EndpointerMode, KaldiRecognizer

__all__ = [
    "MODEL_DIRS",
    "BatchModel",
    "BatchRecognizer",
    "EndpointerMode",
    "GpuInit",
    "GpuThreadInit",
    "KaldiRecognizer",
    "Model",
    "Processor",
    "SetLogLevel",
    "SpkModel",
    "list_languages",
    "list_models",
]


def SetLogLevel(level: int) -> None:
    """As in Vosk, -1 hides all but warnings and errors, and -2 hides warnings too. We log through `logging`."""
    logging.getLogger("bridge").setLevel(logging.ERROR if level < -1 else logging.WARNING if level < 0 else 0)


def GpuInit() -> None:
    """Do nothing, since a `Model` finds a usable GPU by itself."""


def GpuThreadInit() -> None:
    """Do nothing, since any thread may use a `Model`."""


def list_models() -> NoReturn:
    """Refuse: nothing is downloaded."""
    raise InputError(f"kaldi-bridge downloads nothing: the models are listed at {MODELS_PAGE}")


list_languages = list_models


class BatchModel:
    """Left out: streams that share a `Model` are batched anyway."""

    def __init__(self, *_: object) -> None:
        raise InputError(
            f"kaldi-bridge has no {type(self).__name__}: use a Model with a KaldiRecognizer on each of several "
            "threads, which are batched together"
        )


class BatchRecognizer(BatchModel):
    """Left out, as `BatchModel` is."""


class Processor:
    """Left out: Vosk's inverse text normalisation, which recognition does not need."""

    def __init__(self, *_: object) -> None:
        raise InputError("kaldi-bridge has no Processor: run Vosk's own, or WeTextProcessing, on the text")
