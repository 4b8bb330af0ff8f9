"""An acoustic model with its graph, and the commands that decode with them."""

import sys
from dataclasses import dataclass
from pathlib import Path

from bridge.ctc.graph import CtcGraph
from bridge.errors import InputError
from bridge.kaldi.options import config_lines
from bridge.kaldi.programs import Command, pipeline
from bridge.kaldi.text import read_number
from bridge.model.description import Description
from bridge.model.folder import ModelFolder


@dataclass(frozen=True)
class Search:
    """The decoder's settings."""

    acoustic_scale: float = 0.1
    beam: float = 15.0
    lattice_beam: float = 8.0
    max_active: int = 7000
    min_active: int = 200
    post_decode_acwt: float = 1.0
    """Stored lattices have their acoustic scores multiplied by this."""


def usual_search(description: Description, *, is_ctc: bool) -> Search:
    """What Kaldi's recipes use for such a model. A chain model is one that stores no priors."""
    if is_ctc:
        return Search(acoustic_scale=1.0)
    if description.origin != "nnet3":
        return Search(beam=13.0)
    # Scaled so that scoring scripts find the best language weight near 10, as for other models.
    return Search() if description.priors else Search(acoustic_scale=1.0, post_decode_acwt=10.0)


@dataclass(frozen=True)
class System:
    """Everything that turns a data folder into lattices."""

    experiment: ModelFolder
    description: Description
    subsampling: int
    """The factor that jobs ask for; 1 leaves the model's own."""
    transform: Path | None
    counts: Path | None
    ivectors: Path | None
    forward_options: tuple[str, ...]
    transition_model: Path
    pdf_count: int
    graph: Path
    ctc: CtcGraph | None
    search: Search
    decoder: str
    """Whose search it is: bridge or kaldi."""
    frame_shift: float

    def options(self, name: str) -> list[str]:
        """The options in one of the experiment's `*_opts` files; none means that the step is left out."""
        if self.description.sample_rate or not (path := self.experiment.file(name)):
            return []
        words = [word for _, line in config_lines(path) for word in line.split()]
        for word in words:
            if not word.startswith("--"):
                raise InputError(f"{path}: expected options such as --name=value, found {word!r}")
        return words

    @property
    def online_cmvn(self) -> tuple[list[str], Path] | None:
        """The options and global statistics of online CMVN, where nnet3's or nnet1's scripts would apply it."""
        if self.experiment.file("online_cmvn"):
            return self.options("cmvn_opts"), self.experiment.folder / "global_cmvn.stats"
        if self.description.origin != "nnet3" and (options := self.options("online_cmvn_opts")):
            return options, self.experiment.folder / "global_cmvn_stats.mat"
        return None

    @property
    def cmvn(self) -> list[str] | None:
        """The options of per-speaker CMVN, if it changes the features."""
        options = self.options("cmvn_opts")
        # steps/nnet3/decode.sh applies it whenever the file exists, and steps/nnet/decode.sh unless it is empty.
        is_asked = options or (self.description.origin == "nnet3" and self.experiment.file("cmvn_opts"))
        is_off = "--norm-means=false" in options and "--norm-vars=true" not in options
        return options if is_asked and not is_off and not self.experiment.file("online_cmvn") else None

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

    def decode_command(self, tables: Path, *options: str) -> Command:
        """Writes lattices for the data in `tables` to stdout, and there words.int and for a CTC model greedy.int."""
        command = [sys.executable, "-P", "-m", "bridge", "nnet3-latgen-faster"]
        command.append(f"--frame-subsampling-factor={self.subsampling}")
        if self.description.origin == "nnet3":
            if self.ivectors:
                period = read_number(self.ivectors / "ivector_period", int)
                command += [f"--online-ivectors=scp:{tables}/ivector_online.scp", f"--online-ivector-period={period}"]
        else:
            command += [f"--feature-transform={self.transform or ''}", f"--class-frame-counts={self.counts or ''}"]
        if self.ctc:
            command.append(f"--greedy-path={tables}/greedy.int")
        inputs = f"ark:{pipeline(*self.feature_commands(tables))} |"
        if self.description.sample_rate:
            inputs = f"scp:{tables}/wav.scp"
            if (tables / "segments").exists():
                command.append(f"--segments={tables}/segments")
        settings = {name: value for name, value in vars(self.search).items() if name != "post_decode_acwt"}
        command += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command += ["--allow-partial=true", f"--search={self.decoder}", f"--transition-model={self.transition_model}"]
        files = [self.experiment.network, self.graph / "HCLG.fst"]
        return [*command, *self.forward_options, *options, "--", *files, inputs, "ark:-", f"ark,t,f:{tables}/words.int"]

    def storage_commands(self) -> list[Command]:
        """From the decoder's lattices to those in lat.JOB.gz."""
        compress = ["gzip", "-c"]
        if (scale := self.search.post_decode_acwt) == 1:
            return [compress]
        return [["lattice-scale", f"--acoustic-scale={scale}", "ark:-", "ark:-"], compress]
