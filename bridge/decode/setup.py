"""An acoustic model with its graph, and the commands that decode with them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bridge.ctc.graph import CtcGraph
from bridge.errors import InputError
from bridge.kaldi.options import config_lines, to_arguments
from bridge.kaldi.programs import Command, pipeline
from bridge.kaldi.text import read_number
from bridge.model.description import Description
from bridge.model.folder import ModelFolder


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


def default_beams(description: Description, *, is_ctc: bool) -> RecipeBeams:
    """The beams that Kaldi's recipes use for such a model. A chain model is one that stores no priors."""
    if is_ctc:
        return RecipeBeams(acoustic_scale=1.0)
    if description.origin != "nnet3":
        return RecipeBeams(beam=13.0)
    # Scaled so that scoring scripts find the best language weight near 10, as for other models.
    return RecipeBeams() if description.priors else RecipeBeams(acoustic_scale=1.0, post_decode_acwt=10.0)


@dataclass(frozen=True)
class DecodeSetup:
    """Everything that turns a data folder into lattices."""

    model_folder: ModelFolder
    description: Description
    subsampling: int
    """The factor that jobs ask for; 1 leaves the model's own."""
    transform: Path | None
    counts: Path | None
    ivectors: Path | None
    chunks: Mapping[str, int]
    """The options for an nnet3 model's chunks that the user gave."""
    transition_model: Path
    pdf_count: int
    graph: Path
    ctc: CtcGraph | None
    beams: RecipeBeams
    search: str
    """Whose search it is: bridge or kaldi."""
    frame_shift: float

    def options(self, name: str) -> list[str]:
        """The options in one of the experiment's `*_opts` files; none means that the step is left out."""
        if self.description.sample_rate or not (path := self.model_folder.file(name)):
            return []
        words = [word for _, line in config_lines(path) for word in line.split()]
        for word in words:
            if not word.startswith("--"):
                raise InputError(f"{path}: expected options such as --name=value, found {word!r}")
        return words

    @property
    def online_cmvn(self) -> tuple[list[str], Path] | None:
        """The options and global statistics of online CMVN, where nnet3's or nnet1's scripts would apply it."""
        if self.model_folder.file("online_cmvn"):
            return self.options("cmvn_opts"), self.model_folder.path / "global_cmvn.stats"
        if self.description.origin != "nnet3" and (options := self.options("online_cmvn_opts")):
            return options, self.model_folder.path / "global_cmvn_stats.mat"
        return None

    @property
    def cmvn(self) -> list[str] | None:
        """The options of per-speaker CMVN, if it changes the features."""
        options = self.options("cmvn_opts")
        # steps/nnet3/decode.sh applies it whenever the file exists, and steps/nnet/decode.sh unless it is empty.
        is_asked = options or (self.description.origin == "nnet3" and self.model_folder.file("cmvn_opts"))
        is_off = "--norm-means=false" in options and "--norm-vars=true" not in options
        return options if is_asked and not is_off and not self.model_folder.file("online_cmvn") else None

    def feature_commands(self, tables: Path) -> list[Command]:
        """The pipeline that prepares the features of the data in the folder `tables`."""
        # A plain copy, except that it skips an empty utterance, which would end apply-cmvn and the whole job.
        commands: list[Command] = [["subsample-feats", "--n=1", f"scp:{tables}/feats.scp", "ark:-"]]
        if self.online_cmvn:
            options, stats = self.online_cmvn
            speakers = [f"--spk2utt=ark:{tables}/spk2utt"]
            commands.append(["apply-cmvn-online", *options, *speakers, stats, "ark:-", "ark:-"])
        if self.cmvn is not None:
            speakers = [f"--utt2spk=ark:{tables}/utt2spk", f"scp:{tables}/cmvn.scp"]
            commands.append(["apply-cmvn", *self.cmvn, *speakers, "ark:-", "ark:-"])
        if deltas := self.options("delta_opts"):
            commands.append(["add-deltas", *deltas, "ark:-", "ark:-"])
        return commands

    def decode_command(self, tables: Path, extra_options: Mapping[str, object]) -> Command:
        """A job's command for the data in the folder `tables`. It writes lattices to stdout, and best paths there."""
        options: dict[str, object] = {"frame_subsampling_factor": self.subsampling, **self.chunks}
        if self.description.origin != "nnet3":
            options |= {"feature_transform": self.transform, "class_frame_counts": self.counts}
        if self.ivectors:
            options["online_ivectors"] = f"scp:{tables}/ivector_online.scp"
            options["online_ivector_period"] = read_number(self.ivectors / "ivector_period", int)
        if self.ctc:
            options["greedy_path"] = tables / "greedy.int"
        inputs = f"ark:{pipeline(*self.feature_commands(tables))} |"
        if self.description.sample_rate:
            inputs = f"scp:{tables}/wav.scp"
            if (tables / "segments").exists():
                options["segments"] = tables / "segments"
        options |= {name: value for name, value in vars(self.beams).items() if name != "post_decode_acwt"}
        options |= {"allow_partial": True, "search": self.search, "transition_model": self.transition_model}
        program = [sys.executable, "-P", "-m", "bridge", "nnet3-latgen-faster"]
        files: Command = [self.model_folder.network, self.graph / "HCLG.fst", inputs]
        return [
            *program,
            *to_arguments({**options, **extra_options}),
            "--",
            *files,
            "ark:-",
            f"ark,t,f:{tables}/words.int",
        ]

    @property
    def input_files(self) -> list[Path]:
        """The files that every job reads, apart from its data."""
        files = [self.model_folder.network, self.transform, self.counts, self.transition_model, self.graph / "HCLG.fst"]
        online_options, stats = self.online_cmvn or ([], None)
        recipe_options = (*online_options, *self.options("cmvn_opts"), *self.options("delta_opts"))
        configs = [Path(word.removeprefix("--config=")) for word in recipe_options if word.startswith("--config=")]
        return [*filter(None, [*files, stats]), *configs]

    def storage_commands(self) -> list[Command]:
        """The pipeline from the decoder's lattices to lat.JOB.gz."""
        compress = ["gzip", "-c"]
        if (scale := self.beams.post_decode_acwt) == 1:
            return [compress]
        return [["lattice-scale", f"--acoustic-scale={scale}", "ark:-", "ark:-"], compress]
