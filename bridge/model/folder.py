"""The one reader of model folders: where Kaldi's scripts and Vosk keep a model's parts, and what they record."""

import mmap
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from bridge.errors import InputError
from bridge.kaldi.options import StandardOptions, config_lines, option, read_config
from bridge.kaldi.text import read_number
from bridge.model.preprocessor import PREPROCESSOR

_NETWORKS = ("final.nnet", "final.mdl", "am/final.mdl", "final.raw", "final.onnx", "model.onnx")
_TRANSFORM = "final.feature_transform"
_COUNTS = ("prior_counts", "ali_train_pdf.counts")
_SUBSAMPLING = "frame_subsampling_factor"
# chain2, prepare_online_decoding.sh and Vosk each keep the factor among other settings.
_CONFIGS = ("conf/model.conf", "conf/online.conf")
_SETTINGS = ("init/info.txt", *_CONFIGS)
# The files of a graph that is composed during the search.
HALVES = ("HCLr.fst", "Gr.fst", "disambig_tid.int")
_GRAPHS = ("HCLG.fst", "graph/HCLG.fst", "HCLr.fst", "graph/HCLr.fst")
_OTHER_PARTS = (
    *("cmvn_opts", "delta_opts", "splice_opts", "online_cmvn", "online_cmvn_opts"),
    *("global_cmvn.stats", "global_cmvn_stats.mat", "final.ie.id", "final.mat", "tree", "phones.txt"),
    PREPROCESSOR,
)
_FLAT_PARTS = ("*.fst", "*.int", "*.conf", "words.txt", "ctc.json")
_SUBFOLDERS = ("am", "conf", "graph", "phones", "ivector", "ivector_extractor", "rescore", "rnnlm")
_RNNLM = ("final.raw", "word_feats.txt", "feat_embedding.final.mat", "special_symbol_opts.conf")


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
_FLAT_SUBSAMPLING = 3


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
        """All of them."""
        return [self.old, self.new, *self.rnnlm]


@dataclass(frozen=True)
class ModelFolder:
    """A network and the folder that says how to use it."""

    network: Path
    path: Path

    @classmethod
    def find(cls, model: Path, srcdir: Path | None = None) -> Self:
        """`model` is an experiment folder or a published model's, or a network in one. `srcdir` replaces the folder."""
        if srcdir:
            if not srcdir.is_dir():
                raise InputError(f"{srcdir}: no such folder")
            return cls(cls.find(model).network, srcdir.absolute())
        if not model.exists():
            raise InputError(f"{model}: no such file or folder")
        if not model.is_dir():
            home = model.absolute().parent
            is_vosk = home.name == "am" and (home.parent / "conf/model.conf").exists()
            return cls(model, home.parent if is_vosk else model.parent)
        for name in _NETWORKS:
            if (model / name).exists() and (not name.endswith(".mdl") or _has_network(model / name)):
                return cls(model / name, model)
        raise InputError(f"{model}: expected an experiment folder with a network in one of {', '.join(_NETWORKS)}")

    def file(self, *names: str) -> Path | None:
        """The first of `names` that the folder has."""
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    def locate(self, name: str) -> Path:
        """A file that one of the folder's configs names, by a path that may be of the machine that made the folder."""
        parts = Path(name).parts
        endings = [os.path.join(*parts[start:]) for start in range(bool(Path(name).anchor), len(parts))]
        if found := self.file(*endings) or (Path(name) if os.path.isfile(name) else None):
            return found
        raise InputError(f"{self.path}: expected to find {os.path.join('', *parts[-2:])}, which its config names")

    @property
    def _is_flat(self) -> bool:
        """Whether it has Vosk's flat layout. An experiment folder is told from that by its cmvn_opts."""
        has_parts = self.file("mfcc.conf", "fbank.conf", "ivector/final.ie") and self.file("HCLG.fst", "HCLr.fst")
        return bool(has_parts and self.network.name == "final.mdl" and not self.file("cmvn_opts"))

    @property
    def is_online(self) -> bool:
        """Whether it was made for an online decoder, which runs a network from start to end without chunks."""
        return self._is_flat or bool(self.file(*_CONFIGS))

    @cached_property
    def settings(self) -> OnlineSettings:
        """Its beams and the files of its front end, as far as it records them."""
        if path := self.file(*_CONFIGS):
            return read_config(OnlineSettings, path)
        return _FLAT_SETTINGS if self._is_flat else OnlineSettings()

    @property
    def endpoint_options(self) -> dict[str, str]:
        """Its `--endpoint.*` options. Those of Vosk's flat layout are Kaldi's defaults."""
        pairs = (line.partition("=") for _, line in config_lines(path)) if (path := self.file(*_CONFIGS)) else ()
        return {name: value.strip() or "true" for name, _, value in pairs if name.startswith("--endpoint.")}

    @property
    def tokens(self) -> Path | None:
        """A CTC model's tokens."""
        return self.file("tokens.txt", "vocab.json", "vocab.txt", "units.txt")

    @property
    def graph(self) -> Path | None:
        """The folder of its own graph."""
        return path.parent if (path := self.file(*_GRAPHS)) else None

    @property
    def online_cmvn(self) -> tuple[list[str], Path] | None:
        """The options and global statistics of online CMVN, if a config or Vosk's layout asks for it."""
        if config := self.settings.cmvn_config:
            return [f"--config={self.locate(config)}"], self.locate(self.settings.global_cmvn_stats)
        stats = self.file("global_cmvn.stats") if self._is_flat else self.file("am/global_cmvn.stats")
        return ([], stats) if stats else None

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
        return Rescoring(old, new, rnnlm)

    @property
    def parts(self) -> list[Path]:
        """The network, and every file beside it that a Kaldi recipe may have made for it."""
        kaldi_networks = [name for name in _NETWORKS if not name.endswith(".onnx")]
        names = (*kaldi_networks, _TRANSFORM, *_COUNTS, _SUBSAMPLING, *_SETTINGS, *_OTHER_PARTS)
        return [self.network, *(self.path / name for name in names)]

    @property
    def decoding_parts(self) -> list[Path]:
        """Its `parts`, and those of its front end, graph and language models."""
        beside = [path for pattern in _FLAT_PARTS for path in self.path.glob(pattern)]
        below = [path for name in _SUBFOLDERS for path in files_in(self.path / name)]
        return [*self.parts, *filter(None, [self.tokens]), *beside, *below]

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
        return _FLAT_SUBSAMPLING if self._is_flat else 0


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


def has_only_halves(graph: Path) -> bool:
    """Whether a graph's folder is composed during the search. One that has the graph whole too is searched whole."""
    return (graph / HALVES[0]).exists() and not (graph / "HCLG.fst").exists()


def files_in(folder: Path) -> list[Path]:
    """What a graph's or an extractor's folder holds, if it exists."""
    return [*folder.glob("*"), *folder.glob("phones/*")]


def _has_network(path: Path) -> bool:
    """Whether a final.mdl holds an nnet3 network, and not just a transition model or GMMs."""
    with path.open("rb") as file:
        return path.stat().st_size > 0 and mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(b"<Nnet3>") >= 0
