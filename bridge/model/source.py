"""A model's files, opened once and named by their content."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from bridge.errors import InputError, error_context
from bridge.model.description import Description
from bridge.model.digests import cached_digest
from bridge.model.import_options import ImportOptions
from bridge.model.input_file import InputFile
from bridge.model.layout import holds_mixtures
from bridge.model.onnx_header import DESCRIPTION_KEY, SEAL_KEY, OnnxHeader, read_onnx_header, seal
from bridge.model.preprocessor import waveform_options

_KALDI_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\0B)?\s*<(/?\w+)>")


class ModelFile(InputFile):
    """A network or a feature transform, in any format."""

    def __init__(self, rxfilename: str | Path, stack: ExitStack) -> None:
        super().__init__(rxfilename, stack)
        self.description: Description | None = None
        self.data_paths: dict[str, Path] = {}
        """The file for each name by which an ONNX model refers to its weights."""
        self.is_sealed = self.has_transition_model = False
        with error_context(self.name):
            self.format = self._format()
            header = self._read_header() if self.format == "onnx" else OnnxHeader()
            self.digest = self.take_digest()
            if DESCRIPTION_KEY in header.metadata:
                self.description = Description.from_json(header.metadata[DESCRIPTION_KEY])
                found = cached_digest("seal", self._key, lambda: seal(self._file, header))
                self.is_sealed = header.metadata.get(SEAL_KEY) == found

    def _format(self) -> Literal["nnet1", "nnet3", "gmm", "onnx"]:
        self._file.seek(0)
        found = _KALDI_START.match(self._file.read(256))
        if not found:
            return "onnx"
        self.has_transition_model = found[1] == b"TransitionModel"
        if self.has_transition_model and holds_mixtures(self._file):
            return "gmm"
        return "nnet3" if found[1] in (b"Nnet3", b"TransitionModel") else "nnet1"

    def _read_header(self) -> OnnxHeader:
        header = read_onnx_header(self._file)
        for name in sorted(header.data_files):
            if not self.path:
                raise InputError(f"its weights are in {name}, so it must be given as a file, not a pipe")
            self.data_paths[name] = _find_data(self.path, name)
            self.data_files.append(self.data_paths[name])
        return header


def _find_data(model: Path, name: str) -> Path:
    """Find one of an ONNX model's data files.

    A link may lead to where the model's own file leads, as in Hugging Face's cache, but nowhere else.
    """
    folders = [model.parent.resolve(), model.resolve().parent]
    outside = InputError(f"its weights are in {name}: expected a file inside the model's folder")
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise outside
    if not (found := next((folder / name for folder in folders if (folder / name).is_file()), None)):
        raise InputError(f"its weights are in {model.parent / name}, which is missing")
    if not any(map(found.resolve().is_relative_to, folders)):
        raise outside
    return found


@dataclass(frozen=True)
class ModelSource:
    """A network, and the feature transform that is still to be put in front of it."""

    network: ModelFile
    transform: ModelFile | None
    options: ImportOptions = field(default_factory=ImportOptions)

    @property
    def name(self) -> str:
        """The names of the model's files, for messages."""
        return self.network.name + (f" with {self.transform.name}" if self.transform else "")

    @property
    def network_digest(self) -> str:
        """The digest that names the network.

        An imported file goes by the name of its source, for as long as nothing else has edited it.
        """
        imported = self.network.description
        digest = imported.network_digest if imported and self.network.is_sealed else self.network.digest
        if self.options == ImportOptions():
            return digest
        chosen = {name: value for name, value in vars(self.options).items() if value}
        return hashlib.sha256(json.dumps([digest, chosen], sort_keys=True).encode()).hexdigest()

    @property
    def origin(self) -> str:
        """nnet1, nnet3, gmm or onnx: what the network is, or was imported from."""
        return self.network.description.origin if self.network.description else self.network.format

    def for_request(self, subsampling: int, *, looped: bool = False) -> "ModelSource":
        """The source to load for a request. An nnet3 network is compiled for a factor of 2, 3 or 4, or none.

        For another factor, rows of one of those are dropped.
        """
        if self.network.format != "nnet3":
            return self
        factor = next((choice for choice in (4, 3, 2) if subsampling and subsampling % choice == 0), 0)
        return replace(self, options=replace(self.options, subsampling=factor, looped=looped))

    @property
    def transform_digest(self) -> str:
        """The digest of the transform, whether given here or imported earlier; empty if there is none."""
        if self.transform:
            return self.transform.digest
        return self.network.description.transform_digest if self.network.description else ""

    @property
    def model_id(self) -> str:
        """The name by which a client asks a server for exactly these weights."""
        return "+".join(filter(None, [self.network_digest, self.transform_digest]))


@contextmanager
def open_source(network: str | Path, transform: str | Path | None = None) -> Iterator[ModelSource]:
    """Open a model and its feature transform. Strings are Kaldi file names, so they may be pipes."""
    with ExitStack() as stack:
        model = ModelFile(network, stack)
        front = ModelFile(transform, stack) if transform else None
        if front and front.format != "nnet1":
            raise InputError(f"{front.name}: expected a feature transform in nnet1 format")
        if front and model.description and model.description.transform_digest:
            if model.description.transform_digest != front.digest:
                raise InputError(
                    f"{model.name} was imported with a feature transform, and {front.name} is another: "
                    "expected the same one or none"
                )
            front = None
        export = model.path if model.format == "onnx" and not model.description else None
        yield ModelSource(model, front, waveform_options(export) if export else ImportOptions())
