"""Where Kaldi's scripts keep a model's parts in an experiment folder."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bridge.errors import InputError
from bridge.kaldi.text import read_number

_NETWORKS = ("final.nnet", "final.mdl", "final.raw", "final.onnx", "model.onnx")


@dataclass(frozen=True)
class Experiment:
    """A network and the folder that says how to use it."""

    network: Path
    folder: Path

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
        return next((self.folder / name for name in names if (self.folder / name).exists()), None)

    @property
    def transform(self) -> Path | None:
        """The feature transform."""
        return self.file("final.feature_transform")

    @property
    def counts(self) -> Path | None:
        """The pdf counts that the priors come from."""
        return self.file("prior_counts", "ali_train_pdf.counts")

    @property
    def subsampling(self) -> int:
        """A chain model's frame subsampling factor; 0 if the folder does not say."""
        return read_number(path, int) if (path := self.file("frame_subsampling_factor")) else 0


def _has_network(path: Path) -> bool:
    """final.mdl may hold only a transition model, or GMMs."""
    with path.open("rb") as file:
        return path.stat().st_size > 0 and mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(b"<Nnet3>") >= 0


def usual_subsampling(model: str | Path) -> int:
    """The subsampling that an experiment folder gives its network; 0 for a file."""
    return Experiment.find(Path(model)).subsampling if os.path.isdir(model) else 0


def model_files(model: str | Path, transform: str | Path | None) -> tuple[str | Path, str | Path | None]:
    """The network and transform that `model` stands for: itself, or the parts of an experiment folder."""
    if not os.path.isdir(model):
        return model, transform
    experiment = Experiment.find(Path(model))
    return experiment.network, experiment.transform if transform is None else transform
