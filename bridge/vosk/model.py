"""Vosk's models: where they are looked for, and how they are loaded."""

import functools
import os
import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from bridge.engine.engine import EngineResources
from bridge.errors import InputError, error_context
from bridge.forks import PerProcess
from bridge.model.device import choose_precision
from bridge.recognition.speaker_vectors import SpeakerModel
from bridge.system.discovery import DecodeOverrides
from bridge.system.system import System

FileName = str | os.PathLike[str]

MODELS_PAGE = "https://alphacephei.com/vosk/models"
MODEL_DIRS: list[FileName | None] = [
    os.environ.get("VOSK_MODEL_PATH"),
    Path("/usr/share/vosk"),
    Path.home() / "AppData/Local/vosk",
    Path.home() / ".cache/vosk",
]


class Model:
    """A model's folder, loaded. Any number of recognisers may share it, on any threads or in forked children."""

    def __init__(self, model_path: FileName | None = None, model_name: str | None = None, lang: str | None = None):
        path = Path(self.get_model_path(model_name, lang) if model_path is None else model_path).absolute()
        with error_context("Failed to create a model"):
            self.system = PerProcess(functools.partial(_open_system, path), "the model")
        weakref.finalize(self, self.system.close)

    def vosk_model_find_word(self, word: str) -> int:
        """The id of a word, or -1 if the model lacks it."""
        number = self.system.get().live.decoder.graphs.symbols.find(word)
        return -1 if number is None else number

    def get_model_path(self, model_name: str | None, lang: str | None) -> str:
        """The folder of the installed model with that name, or else for that language."""
        if model_name is not None:
            return _installed(model_name.__eq__, f"named {model_name}")
        if lang is None:
            raise InputError("expected a model's path, name or language")
        return _installed(re.compile(f"vosk-model(-small)?-{re.escape(lang)}").match, f"for the language {lang}")


class SpkModel:
    """A speaker model's folder, loaded."""

    def __init__(self, model_path: FileName) -> None:
        with error_context("Failed to create a speaker model"):
            self.model = PerProcess(functools.partial(SpeakerModel, Path(model_path).absolute()), "the speaker model")
        weakref.finalize(self, self.model.close)


def _open_system(path: Path, stack: ExitStack) -> System:
    resources = EngineResources("auto", 0, precision=choose_precision(None) or "float32")
    system = System.open(path, DecodeOverrides(), resources, stack)
    _ = system.live  # a model that cannot stream is refused now
    return system


def _installed(is_wanted: Callable[[str], object], wanted: str) -> str:
    folders = [Path(folder) for folder in MODEL_DIRS if folder]
    for path in (path for folder in folders for path in sorted(folder.glob("*"))):
        if is_wanted(path.name) and path.is_dir():
            return str(path)
    raise InputError(
        f"there is no model {wanted} in {', '.join(map(str, folders))}, and kaldi-bridge downloads nothing: "
        f"get one from {MODELS_PAGE} and unpack it into {folders[-1]}"
    )
