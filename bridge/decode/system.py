"""An acoustic model with its graph, and the commands that decode with them."""

import logging
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from bridge.decode.programs import Command, pipeline
from bridge.errors import InputError
from bridge.kaldi.options import config_lines
from bridge.model.experiment import Experiment

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search:
    """The decoder's settings. The defaults are those of steps/nnet/decode.sh."""

    acoustic_scale: float = 0.1
    beam: float = 13.0
    lattice_beam: float = 8.0
    max_active: int = 7000
    min_active: int = 200


@dataclass(frozen=True)
class System:
    """Everything that turns features into lattices."""

    experiment: Experiment
    transform: Path | None
    counts: Path | None
    transition_model: Path
    graph: Path
    search: Search
    frame_shift: float

    def options(self, name: str) -> list[str]:
        """The options in one of the experiment's `*_opts` files; none means that the step is left out."""
        if not (path := self.experiment.file(name)):
            return []
        words = [word for _, line in config_lines(path) for word in line.split()]
        for word in words:
            if not word.startswith("--"):
                raise InputError(f"{path}: expected options such as --name=value, found {word!r}")
        return words

    def feature_commands(self, tables: Path) -> list[Command]:
        """The pipeline that prepares the features of the data in the folder `tables`."""
        commands: list[Command] = [["copy-feats", f"scp:{tables}/feats.scp", "ark:-"]]
        if online := self.options("online_cmvn_opts"):
            stats = self.experiment.folder / "global_cmvn_stats.mat"
            commands.append(
                ["apply-cmvn-online", *online, f"--spk2utt=ark:{tables}/spk2utt", stats, "ark:-", "ark:-"]
            )
        if cmvn := self.options("cmvn_opts"):
            speakers = [f"--utt2spk=ark:{tables}/utt2spk", f"scp:{tables}/cmvn.scp"]
            commands.append(["apply-cmvn", *cmvn, *speakers, "ark:-", "ark:-"])
        if deltas := self.options("delta_opts"):
            commands.append(["add-deltas", *deltas, "ark:-", "ark:-"])
        return commands

    def job_script(self, tables: Path, server: str, lattices: Path) -> str:
        """Shell text that decodes the data in `tables`, noting best paths there in words.int as it goes."""
        forward: Command = [
            *(
                sys.executable,
                "-P",
                "-m",
                "bridge",
                "nnet-forward",
                f"--server={server}",
                "--no-softmax=true",
            ),
            f"--feature-transform={self.transform or ''}",
            f"--class-frame-counts={self.counts or ''}",
            *("--", self.experiment.network, f"ark:{pipeline(*self.feature_commands(tables))} |", "ark:-"),
        ]
        decoder: Command = [
            "latgen-faster-mapped",
            *(f"--{name.replace('_', '-')}={value}" for name, value in vars(self.search).items()),
            *("--allow-partial=true", self.transition_model, self.graph / "HCLG.fst"),
            *("ark:-", "ark:-", f"ark,t,f:{tables}/words.int"),
        ]
        return f"set -o pipefail\n{pipeline(forward, decoder, ['gzip', '-c'])} > {shlex.quote(str(lattices))}"
