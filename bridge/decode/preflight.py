"""Checks before any job starts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bridge.decode.commands import audio_steps, decode_command, feature_commands
from bridge.decode.data_dir import DataDir
from bridge.decode.results import read_paths
from bridge.errors import InputError
from bridge.files import scratch_folder
from bridge.kaldi import programs
from bridge.kaldi.records import Fetcher
from bridge.kaldi.text import read_lines, write_map
from bridge.system.setup import DecodeSetup
from bridge.system.token_check import SAMPLE_UTTERANCES, TokenCheck


def check_sizes(setup: DecodeSetup, data: DataDir) -> None:
    """Refuse features or i-vectors that the model does not take."""
    model, description = setup.model_folder.network, setup.description
    columns = 0 if description.sample_rate else _feature_dim(setup, data)
    if columns and description.input_dim not in (0, columns):
        steps = ", ".join(str(command[0]) for command in feature_commands(setup, Path())[1:])
        raise InputError(
            f"{data.folder / 'feats.scp'} has {columns} columns{f' after {steps}' if steps else ''}, "
            f"but {model}{f' with {setup.transform}' if setup.transform else ''} takes {description.input_dim}"
        )
    _check_ivectors(setup, data)


def check_tokens(setup: DecodeSetup, data: DataDir, job_options: Mapping[str, object]) -> None:
    """Run a CTC model on a few utterances. With the wrong tokens or blank, a decode gives nonsense and no error."""
    if not (check := TokenCheck.of(setup)):
        return
    with _sample(data) as folder:
        # Only the greedy paths are wanted, and with the wrong tokens a wide beam might search for minutes.
        narrow = {"max_active": 50, "min_active": 50, "lattice_beam": 0.1, "determinize_lattice": False}
        for step in audio_steps(setup, folder) if data.needs_features else ():
            programs.run(step)
        programs.run(decode_command(setup, folder, {**job_options, **narrow}))
        check.check_paths(read_paths(folder / "greedy.int").values())


def _check_ivectors(setup: DecodeSetup, data: DataDir) -> None:
    model, expected = setup.model_folder.network, setup.description.ivector_dim
    if not setup.ivectors:
        if expected:
            raise InputError(f"{model} takes i-vectors of {expected} dimensions: name their folder with --ivectors")
        return
    table = data.tables["ivector_online.scp"]
    if (location := next((table[key] for key in data.keys if key in table), None)) is None:
        raise InputError(f"{setup.ivectors} has no i-vector for any utterance of {data.folder}")
    with Fetcher(2) as fetcher:
        if (found := fetcher.fetch(location).shape[1]) != expected:
            raise InputError(f"the i-vectors in {setup.ivectors} have {found} dimensions, but {model} takes {expected}")
    ids = [folder / "final.ie.id" for folder in (setup.model_folder.path, setup.ivectors)]
    if all(path.exists() for path in ids) and len({str([line for _, line in read_lines(path)]) for path in ids}) > 1:
        raise InputError(f"{ids[0]} and {ids[1]} differ: the i-vectors come from another extractor")


@contextmanager
def _sample(data: DataDir) -> Iterator[Path]:
    """The tables of a few utterances from all over the data, which have CMVN statistics if any do."""
    cmvn, speakers = data.tables.get("cmvn.scp", {}), data.tables["utt2spk"]
    keys = [key for key in data.keys if speakers[key] in cmvn] or data.keys
    with scratch_folder() as scratch:
        for name, table in data.subset(keys[:: -(-len(keys) // SAMPLE_UTTERANCES)]).items():
            write_map(scratch / name, table.items())
        yield scratch


def _feature_dim(setup: DecodeSetup, data: DataDir) -> int:
    with _sample(data) as folder:
        report = programs.run(*feature_commands(setup, folder), ["feat-to-dim", "ark:-", "ark,t:-"])
    return max(map(int, re.findall(r" (\d+) *$", report, re.MULTILINE)), default=0)
