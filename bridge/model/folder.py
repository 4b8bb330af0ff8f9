"""The one reader of model folders: where Kaldi's scripts and Vosk keep a model's parts, and what they record."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from bridge.errors import InputError, UnknownSettingError, error_context
from bridge.files import refuse_stand_in
from bridge.kaldi.options import StandardOptions, config_lines, option, read_config
from bridge.kaldi.text import read_number
from bridge.model.layout import (
    EXPERIMENT,
    LOOKAHEAD_FILES,
    ONLINE,
    VOSK,
    VOSK_FLAT,
    ZAMIA,
    Layout,
    holds_mixtures,
    holds_network,
    layout_of,
)
from bridge.model.preprocessor import PREPROCESSOR

_TRANSFORM = "final.feature_transform"
_COUNTS = ("prior_counts", "ali_train_pdf.counts")
_SUBSAMPLING = "frame_subsampling_factor"
_CHAIN2_SETTINGS = "init/info.txt"
_RECIPE_PARTS = (
    *("final.nnet", "final.mdl", "final.raw", _TRANSFORM, *_COUNTS, _SUBSAMPLING, _CHAIN2_SETTINGS),
    *("cmvn_opts", "delta_opts", "splice_opts", "online_cmvn", "online_cmvn_opts"),
    *("global_cmvn.stats", "global_cmvn_stats.mat", "final.ie.id", "final.mat", "tree", "phones.txt"),
    PREPROCESSOR,
)
_FLAT_PARTS = ("*.fst", "*.int", "*.conf", "words.txt", "ctc.json")
_SUBFOLDERS = ("am", "conf", "phones", "ivector_extractor", "rescore", "rnnlm")
_RNNLM = ("final.raw", "word_feats.txt", "feat_embedding.final.mat", "special_symbol_opts.conf")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".zst", ".7z", ".whl")
_MOST_NESTED = 3


@dataclass
class OnlineSettings(StandardOptions):
    """What online.conf or Vosk's model.conf says. Zero or empty means that it is silent."""

    IGNORED = (
        *("endpoint.*", "ivector-silence-weighting.*", "computation.*", "optimization.*", "debug-computation"),
        *("frame-subsampling-factor", "frames-per-chunk", "extra-left-context-initial", "plp-config"),
        *("beam-delta", "prune-interval", "hash-ratio", "memory-pool-*", "determinize-*", "*-determinize"),
        *("delta", "max-mem", "minimize", "do-endpointing", "online", "chunk-length", "word-symbol-table"),
    )

    acoustic_scale: float = option(0.0, "Scale on the log-likelihoods")
    beam: float = option(0.0, "Decoding beam")
    lattice_beam: float = option(0.0, "Lattice beam")
    max_active: int = option(0, "Most active states")
    min_active: int = option(0, "Fewest active states")
    feature_type: str = option("", "mfcc or fbank")
    mfcc_config: str = option("", "The options of MFCCs")
    fbank_config: str = option("", "The options of filterbanks")
    add_pitch: bool = option(False, "Append pitch features")
    online_pitch_config: str = option("", "The options of pitch features")
    cmvn_config: str = option("", "The options of online CMVN on the network's input")
    global_cmvn_stats: str = option("", "The statistics that online CMVN starts from")
    ivector_extraction_config: str = option("", "The options and files of the i-vector extractor")


# Vosk's flat layout has no config: these are built into Vosk.
_FLAT_SETTINGS = OnlineSettings(acoustic_scale=1.0, beam=13.0, lattice_beam=6.0, max_active=7000)


@dataclass(frozen=True)
class Rescoring:
    """The language models that take the place of a graph's own in its lattices."""

    old: Path
    """The graph's own."""
    new: Path
    """A const ARPA model."""
    rnnlm: tuple[Path, ...]
    """A recurrent model's network, word features, feature embedding and options; or nothing."""

    @property
    def files(self) -> list[Path]:
        """Every file that rescoring reads."""
        return [self.old, self.new, *self.rnnlm]


@dataclass(frozen=True)
class ModelFolder:
    """A network and the folder that says how to use it."""

    network: Path
    path: Path

    @classmethod
    def find(cls, model: Path, srcdir: Path | None = None) -> Self:
        """Read an experiment's or a published model's folder, given it or its network. `srcdir` replaces the folder."""
        if srcdir:
            if not srcdir.is_dir():
                raise InputError(f"{srcdir}: no such folder")
            return cls(cls.find(model).network, srcdir.absolute())
        if not model.exists():
            raise InputError(f"{model}: no such file or folder")
        if model.is_dir():
            return cls._within(model)
        if model.suffix.lower() in _ARCHIVES:
            raise InputError(f"{model} is an archive: unpack it, and name the folder that it holds")
        return cls(model, _home(model.parent))

    @classmethod
    def _within(cls, folder: Path) -> Self:
        """The model in `folder`, or the only one in a folder further down, where unpacking an archive may leave it."""
        level = [_home(folder)]
        if not _network_in(level[0]) and (path := folder / "final.mdl").is_file():
            with path.open("rb") as file:
                if holds_mixtures(file):
                    return cls(path, folder)
        for _ in range(_MOST_NESTED):
            if len(found := [cls(network, path) for path in level if (network := _network_in(path))]) == 1:
                return found[0]
            if found:
                names = ", ".join(str(each.path) for each in found[:5])
                raise InputError(f"{folder} holds {len(found)} models, such as {names}: expected the folder of one")
            # The folders beside a transition model are of other things.
            level = [path for above in level if not (above / "final.mdl").exists() for path in _subfolders(above)]
        archives = (f"; unpack {path.name}" for path in sorted(folder.iterdir()) if path.suffix in _ARCHIVES)
        names = ", ".join((*EXPERIMENT.networks, *VOSK.networks))
        raise InputError(f"{folder}: expected a model's folder, with a network in one of {names}{next(archives, '')}")

    @cached_property
    def layout(self) -> Layout:
        """Which of its files count. An exported network beside a Kaldi model's files is none of Vosk's."""
        layout = layout_of(self.path)
        return EXPERIMENT if layout in (VOSK_FLAT, ONLINE) and self.network.suffix != ".mdl" else layout

    def file(self, *names: str) -> Path | None:
        """The first of `names` that the folder has."""
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    def recipe_file(self, *names: str) -> Path | None:
        """Like `file`, for what Kaldi's training scripts leave. A published model's decoder may read none of that."""
        return None if (recipe := self.layout.recipe) is None else self.file(*(os.path.join(recipe, n) for n in names))

    def lacks(self, message: str) -> InputError:
        """The error for a missing part. An experiment need not have its front end, but a published model must."""
        return (UnknownSettingError if self.layout is EXPERIMENT else InputError)(f"{self.path} {message}")

    def locate(self, name: str) -> Path:
        """A file that one of the folder's configs names, by a path that may be of the machine that made the folder."""
        if found := find_named(name, [self.path]) or (Path(name).absolute() if os.path.isfile(name) else None):
            return found
        wanted = os.path.join("", *Path(name).parts[-2:])
        raise InputError(f"{self.path}: expected to find {wanted}, which its config names")

    @property
    def is_online(self) -> bool:
        """Whether it was made for an online decoder, which runs a network from start to end without chunks."""
        return self.layout.is_online or bool(self._config)

    @property
    def _config(self) -> Path | None:
        return self.file(*self.layout.settings)

    @cached_property
    def settings(self) -> OnlineSettings:
        """Its beams and the files of its front end, as far as it records them."""
        if self._config:
            return read_config(OnlineSettings, self._config)
        return _FLAT_SETTINGS if self.layout is VOSK_FLAT else OnlineSettings()

    @property
    def endpoint_options(self) -> dict[str, str]:
        """Its `--endpoint.*` options. Those of Vosk's flat layout are Kaldi's defaults."""
        pairs = (line.partition("=") for _, line in config_lines(self._config)) if self._config else ()
        return {name: v.strip() if equals else "true" for name, equals, v in pairs if name.startswith("--endpoint.")}

    @property
    def tokens(self) -> Path | None:
        """A CTC model's tokens."""
        return self.recipe_file("tokens.txt", "vocab.json", "vocab.txt", "units.txt")

    @property
    def graph(self) -> Path | None:
        """The folder of its own graph."""
        names = (
            os.path.join(folder, name) for name in ("HCLG.fst", LOOKAHEAD_FILES[0]) for folder in self.layout.graphs
        )
        return path.parent if (path := self.file(*names)) else None

    @property
    def online_cmvn(self) -> tuple[list[str], Path] | None:
        """The options and global statistics of online CMVN, if a config or Vosk's layout asks for it."""
        if config := self.settings.cmvn_config:
            return [f"--config={self.locate(config)}"], self.locate(self.settings.global_cmvn_stats)
        return ([], stats) if (stats := self.file(*self.layout.online_cmvn_stats)) else None

    @property
    def rescoring(self) -> Rescoring | None:
        """What rescores the lattices of its own graph. As in Vosk, rnnlm/ counts only beside rescore/."""
        if not (new := self.file("rescore/G.carpa")):
            return None
        if not (old := self.file("rescore/G.fst")):
            raise InputError(f"{new.parent}: expected G.fst, the graph's language model, beside G.carpa")
        rnnlm = tuple(self.path / "rnnlm" / name for name in _RNNLM) if self.file("rnnlm/final.raw") else ()
        if missing := next((path for path in rnnlm if not path.exists()), None):
            raise InputError(f"{missing.parent}: expected {missing.name} beside final.raw")
        for path in (old, new, *rnnlm):
            with error_context(str(path)), path.open("rb") as file:
                refuse_stand_in(file)
        return Rescoring(old, new, rnnlm)

    @property
    def parts(self) -> list[Path]:
        """The network, and every file beside it that a Kaldi recipe may have made for it."""
        recipe = self.path / (self.layout.recipe or "")
        configs = (self.path / name for name in (*VOSK.networks, *EXPERIMENT.settings))
        return [self.network, *(recipe / name for name in _RECIPE_PARTS), *configs]

    @property
    def decoding_parts(self) -> list[Path]:
        """Every file that decoding reads: the `parts`, and those of the front end, graph and language models."""
        beside = [path for pattern in _FLAT_PARTS for path in self.path.glob(pattern)]
        folders = filter(None, (*_SUBFOLDERS, *self.layout.graphs, *self.layout.extractors))
        below = [path for name in folders for path in files_in(self.path / name)]
        return [*self.parts, *filter(None, [self.tokens]), *beside, *below]

    @property
    def transform(self) -> Path | None:
        """The feature transform."""
        return self.recipe_file(_TRANSFORM)

    @property
    def counts(self) -> Path | None:
        """The pdf counts that the priors come from."""
        return self.recipe_file(*_COUNTS)

    @property
    def subsampling(self) -> int:
        """The frame subsampling factor, from wherever the folder records it; 0 if it does not."""
        if path := self.file(_SUBSAMPLING) if self.layout is ONLINE else self.recipe_file(_SUBSAMPLING):
            return read_number(path, int)
        for path in filter(None, [self.recipe_file(_CHAIN2_SETTINGS), *map(self.file, self.layout.settings)]):
            for number, line in reversed(list(config_lines(path))):
                if found := re.fullmatch(r"(?i)(?:--)?frame[-_]subsampling[-_]factor[=\s]+(.*)", line):
                    if not re.fullmatch("[1-9][0-9]{0,2}", found[1]):
                        raise InputError(f"{path}: line {number}: expected a factor such as 3, found {found[1]!r}")
                    return int(found[1])
        return self.layout.subsampling


@dataclass(frozen=True)
class ModelFiles:
    """The network, transform and folder that a command's MODEL argument stands for."""

    network: str | Path
    transform: str | Path | None
    folder: ModelFolder | None
    """None for a pipe."""

    @classmethod
    def find(cls, model: str | Path, transform: str | Path | None) -> Self:
        """Find a model's files from a folder, file or pipe. A folder brings its transform, unless one is given."""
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


def is_lookahead_only(graph: Path) -> bool:
    """Whether a graph's folder is composed during the search. One that has the graph whole too is searched whole."""
    return (graph / LOOKAHEAD_FILES[0]).exists() and not (graph / "HCLG.fst").exists()


def files_in(folder: Path) -> list[Path]:
    """What a graph's or an extractor's folder holds, if it exists."""
    return [*folder.glob("*"), *folder.glob("phones/*")]


def find_named(name: str, folders: list[Path]) -> Path | None:
    """The file that a config names by a path of another machine: as much of that path's end as one of `folders` has."""
    parts = Path(name).parts
    endings = (Path(*parts[start:]) for start in range(bool(Path(name).anchor), len(parts)))
    return next((folder / ending for ending in endings for folder in folders if (folder / ending).is_file()), None)


def _home(folder: Path) -> Path:
    """The folder of the whole model, for the one that its network is in."""
    above = folder.absolute().parent
    layout = {"am": VOSK, "model": ZAMIA}.get(folder.absolute().name)
    is_part = layout and layout_of(above) is layout and (layout is ZAMIA or (above / VOSK.settings[0]).exists())
    return above if is_part else folder


def _network_in(folder: Path) -> Path | None:
    paths = filter(Path.exists, (folder / name for name in layout_of(folder).networks))
    return next((path for path in paths if path.suffix != ".mdl" or holds_network(path)), None)


def _subfolders(folder: Path) -> Iterator[Path]:
    """A folder's subfolders, without hidden ones and the one that macOS adds to an archive."""
    if os.access(folder, os.R_OK | os.X_OK):
        yield from (
            path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "__")) and path.is_dir()
        )
