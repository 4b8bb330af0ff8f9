"""Where Kaldi's scripts keep a model's parts in an experiment folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bridge.errors import InputError

_NETWORKS = ("final.nnet", "final.onnx", "model.onnx")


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
            if (model / name).exists():
                return cls(model / name, model)
        raise InputError(f"{model}: expected an experiment folder with one of {', '.join(_NETWORKS)}")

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


def model_files(model: str | Path, transform: str | Path | None) -> tuple[str | Path, str | Path | None]:
    """The network and transform that `model` stands for: itself, or the parts of an experiment folder."""
    if not Path(model).is_dir():
        return model, transform
    experiment = Experiment.find(Path(model))
    return experiment.network, experiment.transform if transform is None else transform
