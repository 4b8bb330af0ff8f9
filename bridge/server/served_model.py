"""One version of one model on a server: its files, its network and, if it has a graph, its recognisers."""

import contextlib
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

from bridge.arrays import Array
from bridge.engine.engine import Engine
from bridge.engine.local_model import LocalModel
from bridge.errors import (
    BridgeError,
    CannotStreamError,
    InputError,
    NoPathError,
    UnknownSettingError,
    UnsupportedGraphError,
)
from bridge.features.front_end import find_front_end
from bridge.forward.request import Options
from bridge.kaldi.text import printable
from bridge.model.digests import file_stamp
from bridge.model.folder import ModelFiles, ModelFolder
from bridge.model.graph_id import graph_id
from bridge.model.source import open_source
from bridge.recognition.live_steps import StepListener
from bridge.recognition.stream import POLICIES, Stream
from bridge.recognition.transcription import transcribe_blocks
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.server.babble import babble
from bridge.server.live_load import SpeechCost
from bridge.system.discovery import DecodeOverrides
from bridge.system.manifest import system_files
from bridge.system.setup import DecodeSetup
from bridge.system.system import System
from bridge.transcripts.request import Request

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 4
_NO_ENDPOINTS = {f"rule{number}.min-utterance-length": 2 * _TRIAL_SECONDS for number in "12345"}


@dataclass(frozen=True)
class ModelOrigin:
    """Where a served model is loaded from, each time."""

    model: str
    transform: str | None
    overrides: DecodeOverrides

    @property
    def has_graph(self) -> bool:
        """Whether it is to recognise speech by a search."""
        folder = ModelFiles.find(self.model, self.transform).folder
        return bool(folder and (self.overrides.graph or folder.graph))

    def paths(self) -> Iterable[Path]:
        """The files that loading it now could read, apart from an ONNX model's data files."""
        files = ModelFiles.find(self.model, self.transform)
        yield from map(Path, filter(None, [files.network, files.transform]))
        yield from system_files(files.folder, self.overrides) if files.folder else ()


def name_models(arguments: Sequence[str]) -> dict[str, str]:
    """Each `[NAME=]MODEL` by its name. Two whose files or folders are named alike go by their paths as given."""
    named: dict[str, str] = {}
    unnamed: dict[str, str] = {}
    for argument in dict.fromkeys(arguments):
        if os.path.exists(argument):
            unnamed[argument] = printable(os.path.basename(os.path.abspath(argument)))
        elif not (found := re.fullmatch(r"([\w.-]+)=(.+)", argument)):
            unnamed[argument] = printable(argument)
        elif named.setdefault(found[1], found[2]) != found[2]:
            raise InputError(f"{found[1]} names both {named[found[1]]} and {found[2]}: expected a name for each")
    counts = Counter([*named, *unnamed.values()])
    for model, name in unnamed.items():
        if named.setdefault(name := printable(model) if counts[name] > 1 else name, model) != model:
            raise InputError(f"{name} names both {named[name]} and {model}: expected a name for each")
    return named


class ServedModel(contextlib.ExitStack):
    """A model that a server offers under a name. It holds its files and threads until it is closed."""

    model: LocalModel

    def __init__(self) -> None:
        super().__init__()
        self.system: System | None = None
        self.is_live = False
        self.refusal = "it is served without a graph, so it gives only scores"
        """Why it has no `system`, or takes no live stream."""
        self.speech_cost = SpeechCost(0)
        self.trial_failure = self._graph_id = self._system_id = ""
        self._origin: ModelOrigin | None = None
        self._stamps: dict[Path, str] = {}

    @classmethod
    def of(cls, model: LocalModel) -> Self:
        """Serve only a model's scores, from files that the caller has opened."""
        served = cls()
        served.model = model
        return served

    @classmethod
    def load(cls, engine: Engine, origin: ModelOrigin) -> Self:
        """Load and warm up what the folder allows. One that cannot recognise gives scores, unless given a graph."""
        served = cls()
        with contextlib.ExitStack() as on_failure:
            on_failure.push(served)
            served._load(engine, origin)
            on_failure.pop_all()
        return served

    def has_changed(self) -> bool:
        """Whether loading it again might give another model. A pipe always might."""
        if not self._origin:
            return False
        source = self.model.source
        is_piped = not all(os.path.exists(file.name) for file in (source.network, source.transform) if file)
        return is_piped or self._stamps != _stamps([*self._origin.paths(), *source.network.data_files])

    def describe(self, name: str) -> pb.Model:
        """What clients are told of it."""
        model, description = self.model, self.model.description
        setup = self.system and self.system.setup
        return pb.Model(
            id=model.model_id,
            name=name,
            files=printable(model.name),
            device=model.device,
            precision=model.engine.precision,
            input_dim=description.input_dim,
            output_dim=description.output_dim,
            ivector_dim=description.ivector_dim,
            sample_rate=description.sample_rate,
            frame_subsampling_factor=model.subsampling,
            recognizes=self.system is not None,
            recognizes_live=self.is_live,
            takes_phrases=isinstance(setup, DecodeSetup) and bool(setup.is_composed or setup.word_alignment),
            graph_id=self._graph_id,
            system_id=self._system_id,
        )

    def _load(self, engine: Engine, origin: ModelOrigin) -> None:
        self._origin, self._stamps = origin, _stamps(origin.paths())
        files = ModelFiles.find(origin.model, origin.transform)
        source = self.enter_context(open_source(files.network, files.transform))
        self._stamps |= _stamps(source.network.data_files)
        if source.network.format == "nnet3":  # a request for another subsampling has it read again
            source.network.keep_copy(self)
        self.model = LocalModel(engine, source, Options(frame_subsampling_factor=files.subsampling))
        try:
            self.model.try_out()
        except InputError as error:  # an exported model may refuse the trial's length, and take real input
            self.trial_failure = str(error)
        folder = files.folder
        if folder and (origin.overrides.graph or folder.graph or self.model.description.tokens or folder.tokens):
            self._load_recognisers(folder, origin.overrides)

    def _load_recognisers(self, folder: ModelFolder, overrides: DecodeOverrides) -> None:
        """Load what turns the model's scores into words, if its folder has that. Files that do not fit are refused."""
        try:
            system = System(folder, self.model.source, overrides, self, lambda *_: self.model)
        except BridgeError as error:
            if overrides.graph or (folder.graph and not _gives_only_scores(error, folder, overrides, self.model)):
                raise
            self.refusal = str(error)
            log.info("Serving no recognition: %s", error)
            return
        self.system, self._system_id = system, system.identify()
        if isinstance(setup := system.setup, DecodeSetup):
            self._graph_id = graph_id(setup.graph, setup.rescoring)
        try:
            if not (system.live and system.has_word_times):
                raise CannotStreamError("it cannot take a live stream: its graph has no word_boundary.int")
            self.is_live = True
        except CannotStreamError as error:
            self.refusal = str(error)
            log.info("Serving no live streams: %s", error)
        self._try_system(system)

    def _try_system(self, system: System) -> None:
        """Take a made-up voice through every stage, which also loads the compiled code. Time it as a live stream."""
        rate = system.features.rate
        voice = babble(_TRIAL_SECONDS, rate)
        if isinstance(system.setup, DecodeSetup) and not self.trial_failure:
            with contextlib.suppress(NoPathError):
                transcribe_blocks(system, [(voice[: rate // 4, None], rate)], Request())  # too short to test tokens
        if self.is_live:
            self.speech_cost = SpeechCost(min(_live_cost(system, voice) for _ in range(2)))


def _live_cost(system: System, voice: Array) -> float:
    """The processor time for a second of a stream. The lattice at its end is left out: babble's can be huge."""
    with Stream(system, system.features.rate, Request(endpoint=_NO_ENDPOINTS), POLICIES["live"]) as stream:
        start, steps = time.thread_time(), cast(StepListener, stream.listener)  # other threads may be serving
        stream.accept(voice)
        return (time.thread_time() - start + steps.seconds_elsewhere) / stream.seconds


def _gives_only_scores(error: BridgeError, folder: ModelFolder, overrides: DecodeOverrides, model: LocalModel) -> bool:
    """Whether a folder whose graph could not be used is one that a recipe's jobs want only scores from."""
    if isinstance(error, UnknownSettingError | UnsupportedGraphError):
        return True
    try:
        if not model.sample_rate:
            find_front_end(folder, overrides.features, model.description)
    except BridgeError as reason:
        return isinstance(reason, UnknownSettingError)
    return False


def _stamps(paths: Iterable[Path]) -> dict[Path, str]:
    return {path: file_stamp(path.stat()) for path in paths if os.path.isfile(path)}
