"""The one reader of model folders: where Kaldi's scripts keep a model's parts, and what they record of it."""

import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bridge.errors import InputError
from bridge.kaldi.options import config_lines
from bridge.kaldi.text import read_number

_NETWORKS = ("final.nnet", "final.mdl", "final.raw", "final.onnx", "model.onnx")
_TRANSFORM = "final.feature_transform"
_COUNTS = ("prior_counts", "ali_train_pdf.counts")
_SUBSAMPLING = "frame_subsampling_factor"
# chain2, prepare_online_decoding.sh and Vosk each keep the factor among other settings.
_SETTINGS = ("init/info.txt", "conf/online.conf", "conf/model.conf")
_OTHER_PARTS = (
    *("cmvn_opts", "delta_opts", "splice_opts", "online_cmvn", "online_cmvn_opts"),
    *("global_cmvn.stats", "global_cmvn_stats.mat", "final.ie.id", "final.mat", "tree", "phones.txt"),
)


@dataclass(frozen=True)
class ModelFolder:
    """A network and the folder that says how to use it."""

    network: Path
    path: Path

    @classmethod
    def find(cls, model: Path) -> Self:
        """`model` is an experiment folder, or a network in one."""
        if not model.exists():
            raise InputError(f"{model}: no such file or folder")
        if not model.is_dir():
            return cls(model, model.parent)
        for name in _NETWORKS:
            if (model / name).exists() and (name != "final.mdl" or _has_network(model / name)):
                return cls(model / name, model)
        raise InputError(f"{model}: expected an experiment folder with a network in one of {', '.join(_NETWORKS)}")

    def file(self, *names: str) -> Path | None:
        """The first of `names` that the folder has."""
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    @property
    def parts(self) -> list[Path]:
        """The network, and every file beside it that a Kaldi recipe may have made for it."""
        kaldi_networks = [name for name in _NETWORKS if not name.endswith(".onnx")]
        names = (*kaldi_networks, _TRANSFORM, *_COUNTS, _SUBSAMPLING, *_SETTINGS, *_OTHER_PARTS)
        return [self.network, *(self.path / name for name in names)]

    @property
    def transform(self) -> Path | None:
        """The feature transform."""
        return self.file(_TRANSFORM)

    @property
    def counts(self) -> Path | None:
        """The pdf counts that the priors come from."""
        return self.file(*_COUNTS)

    @property
    def subsampling(self) -> int:
        """The frame subsampling factor, from wherever the folder records it; 0 if it does not."""
        if path := self.file(_SUBSAMPLING):
            return read_number(path, int)
        for path in filter(None, map(self.file, _SETTINGS)):
            for number, line in reversed(list(config_lines(path))):
                if found := re.fullmatch(r"(?i)(?:--)?frame[-_]subsampling[-_]factor[=\s]+(.*)", line):
                    if not re.fullmatch("[1-9][0-9]{0,2}", found[1]):
                        raise InputError(f"{path}: line {number}: expected a factor such as 3, found {found[1]!r}")
                    return int(found[1])
        return 0


@dataclass(frozen=True)
class ModelFiles:
    """The network, transform and folder that a command's MODEL argument stands for."""

    network: str | Path
    transform: str | Path | None
    folder: ModelFolder | None
    """None for a pipe."""

    @classmethod
    def find(cls, model: str | Path, transform: str | Path | None) -> Self:
        """`model` is a folder, a file or a pipe. A folder brings its own transform, unless `transform` is given."""
        if not os.path.exists(model):
            return cls(model, transform, None)
        folder = ModelFolder.find(Path(model))
        if not os.path.isdir(model):
            return cls(model, transform, folder)
        return cls(folder.network, folder.transform if transform is None else transform, folder)

    @property
    def subsampling(self) -> int:
        """What the model's folder records; 0 if nothing."""
        return self.folder.subsampling if self.folder else 0


def _has_network(path: Path) -> bool:
    """Whether a final.mdl holds an nnet3 network, and not just a transition model or GMMs."""
    with path.open("rb") as file:
        return path.stat().st_size > 0 and mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(b"<Nnet3>") >= 0
