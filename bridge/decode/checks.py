"""Checks before any job starts."""

import re
import tempfile
from contextlib import closing
from pathlib import Path

from bridge.decode import programs
from bridge.decode.data import Data
from bridge.decode.system import System
from bridge.errors import InputError
from bridge.kaldi.objects import open_object
from bridge.kaldi.readers import read_matrices

# The first utterances may be ones that Kaldi's programs skip.
_SAMPLE = 20


def check_sizes(system: System, data: Data, input_dim: int, output_dim: int) -> None:
    """The features, the model, the priors and the transition model must agree."""
    model = system.experiment.network
    if (columns := _feature_dim(system, data)) != input_dim:
        steps = ", ".join(str(command[0]) for command in system.feature_commands(Path())[1:])
        raise InputError(
            f"{data.folder / 'feats.scp'} has {columns} columns{f' after {steps}' if steps else ''}, "
            f"but {model}{f' with {system.transform}' if system.transform else ''} takes {input_dim}"
        )
    found = re.search(r"number of pdfs (\d+)", programs.run(["am-info", system.transition_model]))
    if (pdfs := int(found[1]) if found else 0) != output_dim:
        raise InputError(f"{system.transition_model} has {pdfs} pdfs, but {model} has {output_dim} outputs")
    if system.counts:
        with open_object(system.counts) as reader:
            if (counts := len(reader.array(1))) != output_dim:
                raise InputError(f"it has {counts} counts, but {model} has {output_dim} outputs")


def _feature_dim(system: System, data: Data) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        keys = sorted(data.feats, key=lambda key: data.speakers[key] not in data.cmvn)
        data.write_subset(keys[:_SAMPLE], Path(scratch))
        sample = f"ark:{scratch}/sample.ark"
        programs.run(*system.feature_commands(Path(scratch)), ["copy-feats", "ark:-", sample])
        with closing(read_matrices(sample)) as matrices:
            return max(int(features.shape[1]) for _, features in matrices)
