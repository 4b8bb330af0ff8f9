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
from typing import Self

import numpy as np

from bridge.asr.discovery import DecodeOverrides
from bridge.asr.live import LiveSystem, live_results
from bridge.asr.setup import DecodeSetup
from bridge.asr.transcriber import Transcriber
from bridge.engine.engine import Engine
from bridge.engine.local_model import LocalModel
from bridge.errors import BridgeError, InputError
from bridge.forward.request import Options
from bridge.model.digests import file_stamp
from bridge.model.folder import ModelFiles, ModelFolder, files_in
from bridge.model.graph_id import graph_id
from bridge.model.source import open_source
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transport import printable

log = logging.getLogger(__name__)

_WARM_UP_SECONDS = 3


@dataclass(frozen=True)
class ModelOrigin:
    """Where a served model is loaded from, each time."""

    model: str
    transform: str | None
    overrides: DecodeOverrides

    def paths(self) -> Iterable[Path]:
        """The files that loading it now could read, apart from an ONNX model's data files."""
        files, overrides = ModelFiles.find(self.model, self.transform), self.overrides
        for name in filter(None, [files.network, files.transform, overrides.graph, *vars(overrides.features).values()]):
            yield from files_in(Path(name)) if os.path.isdir(name) else [Path(name)]
        yield from files.folder.decoding_parts if files.folder else ()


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
    """It holds its files and threads until it is closed."""

    model: LocalModel

    def __init__(self) -> None:
        super().__init__()
        self.transcriber: Transcriber | None = None
        self.live: LiveSystem | None = None
        self.refusal = "it is served without a graph, so it gives only scores"
        """Why it has no `transcriber`, or no `live`."""
        self.trial_failure = self._graph_id = ""
        self._origin: ModelOrigin | None = None
        self._stamps: dict[Path, str] = {}

    @classmethod
    def of(cls, model: LocalModel) -> Self:
        """One that gives only scores, from files that someone else has opened."""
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
        setup = self.transcriber and self.transcriber.setup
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
            recognizes=self.transcriber is not None,
            recognizes_live=self.live is not None,
            takes_phrases=isinstance(setup, DecodeSetup) and bool(setup.halves),
            graph_id=self._graph_id,
        )

    def time_live_trial(self) -> tuple[float, float]:
        """Recognise some noise as a live stream. Gives its seconds, and the processor time that it took."""
        if not self.live:
            return 0, 0
        start, rate = time.process_time(), self.live.input.rate
        noise = np.random.default_rng(0).normal(0, 1000, _WARM_UP_SECONDS * rate).astype("<i2").tobytes()
        list(live_results(self.live, [noise], rate, {}))
        return _WARM_UP_SECONDS, time.process_time() - start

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
        try:
            self.transcriber = Transcriber(folder, self.model.source, overrides, self, lambda _: self.model)
            if isinstance(setup := self.transcriber.setup, DecodeSetup):
                self._graph_id = graph_id(setup.graph, setup.rescoring)
            self.live = LiveSystem(self.transcriber)
            self.time_live_trial()  # it loads the compiled code, so that no caller waits for that
        except BridgeError as error:
            if overrides.graph and not self.transcriber:
                raise
            self.live, self.refusal = None, str(error)
            log.info("Serving no %s: %s", "live streams" if self.transcriber else "recognition", error)


def _stamps(paths: Iterable[Path]) -> dict[Path, str]:
    return {path: file_stamp(path.stat()) for path in paths if os.path.isfile(path)}
