"""An acoustic model with its graph, its beams and the steps between its features and its input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bridge.ctc.graph import CtcGraph
from bridge.features.front_end import FeatureOverrides
from bridge.kaldi.options import config_words
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.description import Description
from bridge.model.folder import ModelFolder, Rescoring, is_lookahead_only
from bridge.model.layout import LOOKAHEAD_FILES, VOSK_FLAT

ALIGNMENT_FILES = ("word_boundary.int", "align_lexicon.int")


@dataclass(frozen=True)
class RecipeBeams:
    """The search settings that a recipe chooses for its kind of model."""

    acoustic_scale: float = 0.1
    beam: float = 15.0
    lattice_beam: float = 8.0
    max_active: int = 7000
    min_active: int = 200
    post_decode_acwt: float = 1.0
    """Stored lattices have their acoustic scores multiplied by this."""

    @property
    def search_options(self) -> dict[str, Any]:
        """Those of the settings that the search itself takes, by name."""
        return {name: value for name, value in vars(self).items() if name != "post_decode_acwt"}

    @property
    def stored_scale(self) -> float:
        """The acoustic scale that gives the search's best path from a stored lattice."""
        return self.acoustic_scale / self.post_decode_acwt


# Scaled so that scoring scripts find the best language weight near 10, as for other models.
_CHAIN_BEAMS = RecipeBeams(acoustic_scale=1.0, post_decode_acwt=10.0)


def default_beams(folder: ModelFolder, description: Description, *, is_ctc: bool) -> RecipeBeams:
    """The folder's own beams, and where it is silent, those of Kaldi's recipes for such a model."""
    recorded = {name: value for name, value in vars(folder.settings).items() if value and name in vars(RecipeBeams())}
    if recorded.get("acoustic_scale") == 1 and not is_ctc:
        recorded["post_decode_acwt"] = _CHAIN_BEAMS.post_decode_acwt
    return replace(_recipe_beams(description, is_ctc), **recorded)


def _recipe_beams(description: Description, is_ctc: bool) -> RecipeBeams:
    """The beams that Kaldi's recipes use for this kind of model. A chain model is one that stores no priors."""
    if is_ctc:
        return RecipeBeams(acoustic_scale=1.0)
    if description.origin == "gmm":
        return RecipeBeams(acoustic_scale=0.083333, beam=13.0, lattice_beam=6.0)
    if description.origin != "nnet3":
        return RecipeBeams(beam=13.0)
    return RecipeBeams() if description.priors else _CHAIN_BEAMS


@dataclass(frozen=True)
class ModelSetup:
    """An acoustic model, and all that is done to its inputs and outputs."""

    model_folder: ModelFolder
    description: Description
    subsampling: int
    """The factor that jobs ask for; 1 leaves the model's own."""
    transform: Path | None
    counts: Path | None
    ivectors: Path | None
    chunks: Mapping[str, int]
    """The options for an nnet3 model's chunks that the user gave."""
    features: FeatureOverrides
    frame_shift: float
    """Seconds an output frame, if the user has said; else 0."""

    def seconds_a_frame(self, input_shift: float) -> float:
        """The output's frame shift, for features that are `input_shift` seconds apart."""
        return self.frame_shift or self.description.seconds_a_frame(input_shift)

    def options(self, name: str) -> list[str]:
        """The options in one of the experiment's `*_opts` files; none means that the step is left out."""
        if self.description.sample_rate or not (path := self.model_folder.recipe_file(name)):
            return []
        return config_words(path)

    @property
    def online_cmvn(self) -> tuple[list[str], Path] | None:
        """The options and global statistics of online CMVN, where nnet3's or nnet1's scripts would apply it."""
        if recorded := self.model_folder.online_cmvn:
            return recorded
        if marker := self.model_folder.recipe_file("online_cmvn"):
            return self.options("cmvn_opts"), marker.with_name("global_cmvn.stats")
        if self.description.origin != "nnet3" and (options := self.options("online_cmvn_opts")):
            return options, self.model_folder.path / "global_cmvn_stats.mat"
        return None

    @property
    def cmvn(self) -> list[str] | None:
        """The options of per-speaker CMVN, if it changes the features."""
        options = self.options("cmvn_opts")
        # steps/nnet3/decode.sh applies it whenever the file exists, and steps/nnet/decode.sh unless it is empty.
        origin = self.description.origin
        is_asked = options or origin == "gmm" or (origin == "nnet3" and self.model_folder.recipe_file("cmvn_opts"))
        is_off = "--norm-means=false" in options and "--norm-vars=true" not in options
        return options if is_asked and not is_off and not self.model_folder.recipe_file("online_cmvn") else None

    @property
    def lda(self) -> Path | None:
        """The matrix that a GMM's spliced frames are multiplied by, if it has one."""
        return self.model_folder.recipe_file("final.mat") if self.description.origin == "gmm" else None

    @property
    def deltas(self) -> list[str] | None:
        """The options of add-deltas, if it is applied. Kaldi's scripts give deltas to every GMM that has no LDA."""
        if self.description.origin == "gmm":
            return None if self.lda else self.options("delta_opts")
        return self.options("delta_opts") or None


@dataclass(frozen=True)
class DecodeSetup(ModelSetup):
    """Everything that turns speech into lattices."""

    transition_model: Path
    transitions: TransitionModel
    graph: Path
    ctc: CtcGraph | None
    beams: RecipeBeams
    search: str
    """Whose search it is: bridge or kaldi."""
    rescoring: Rescoring | None
    trust_tokens: bool
    """Whether a CTC graph's tokens go untested."""

    @cached_property
    def lookahead_files(self) -> list[Path]:
        """The files of a graph to be composed during the search, if the folder has them all."""
        paths = [self.graph / name for name in LOOKAHEAD_FILES]
        return paths if all(map(Path.exists, paths)) else []

    @cached_property
    def is_composed(self) -> bool:
        """Whether the graph is composed during the search."""
        return is_lookahead_only(self.graph)

    @property
    def graph_files(self) -> list[Path]:
        """What the search reads."""
        return self.lookahead_files if self.is_composed else [self.graph / "HCLG.fst"]

    @property
    def word_alignment(self) -> Path | None:
        """The graph's word_boundary.int or align_lexicon.int. Without either, word times can be seconds off."""
        return find_word_alignment(self.graph, is_flat=self.model_folder.layout is VOSK_FLAT)


def find_word_alignment(graph: Path, *, is_flat: bool = False) -> Path | None:
    """A graph folder's word_boundary.int or align_lexicon.int. Those in phones/ come first, unless it `is_flat`."""
    folders = ("", "phones") if is_flat else ("phones", "")
    return next(filter(Path.exists, (graph / folder / name for name in ALIGNMENT_FILES for folder in folders)), None)
