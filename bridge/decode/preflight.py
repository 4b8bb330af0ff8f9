"""Checks before any job starts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bridge.ctc.greedy import Greedy
from bridge.decode.data_dir import DataDir
from bridge.decode.scoring import read_paths
from bridge.decode.setup import DecodeSetup
from bridge.errors import InputError, error_context
from bridge.files import scratch_folder
from bridge.kaldi import programs
from bridge.kaldi.objects import open_object
from bridge.kaldi.records import Fetcher
from bridge.kaldi.text import read_lines, split_words, write_map

_SAMPLE = 8


def check_sizes(setup: DecodeSetup, data: DataDir) -> None:
    """Refuse features, i-vectors, a model, priors, tokens and a transition model that do not agree."""
    model, description = setup.model_folder.network, setup.description
    columns = 0 if description.sample_rate else _feature_dim(setup, data)
    if columns and description.input_dim not in (0, columns):
        steps = ", ".join(str(command[0]) for command in setup.feature_commands(Path())[1:])
        raise InputError(
            f"{data.folder / 'feats.scp'} has {columns} columns{f' after {steps}' if steps else ''}, "
            f"but {model}{f' with {setup.transform}' if setup.transform else ''} takes {description.input_dim}"
        )
    _check_ivectors(setup, data)
    _check_phones(setup)
    if not (outputs := description.output_dim):
        return
    if setup.ctc:
        tokens = setup.ctc.alphabet.tokens
        if len(tokens) != outputs:
            raise InputError(f"{setup.graph} was made for {len(tokens)} tokens, but {model} has {outputs} outputs")
        for column, (ours, theirs) in enumerate(zip(tokens, description.tokens, strict=False)):
            if ours != theirs:
                raise InputError(f"token {column} is {ours!r} in {setup.graph}, but {theirs!r} in {model}")
    if (pdfs := setup.pdf_count) != outputs:
        raise InputError(f"{setup.transition_model} has {pdfs} pdfs, but {model} has {outputs} outputs")
    if setup.counts:
        with open_object(setup.counts) as reader:
            if (counts := len(reader.array(1))) != outputs:
                raise InputError(f"it has {counts} counts, but {model} has {outputs} outputs")


def check_tokens(setup: DecodeSetup, data: DataDir, job_options: Mapping[str, object]) -> None:
    """Run a CTC model on a few utterances. With the wrong tokens or blank, a decode gives nonsense and no error."""
    if not setup.ctc:
        return
    with _sample(data) as folder:
        # Only the greedy paths are wanted, and with the wrong tokens a wide beam might search for minutes.
        narrow = {"max_active": 50, "min_active": 50, "lattice_beam": 0.1, "determinize_lattice": False}
        programs.run(setup.decode_command(folder, {**job_options, **narrow}))
        paths = read_paths(folder / "greedy.int")
    with error_context(f"the tokens of {setup.graph} do not fit {setup.model_folder.network} (or say --trust-tokens)"):
        Greedy(setup.ctc).check(paths.values())


def _check_phones(setup: DecodeSetup) -> None:
    """Refuse a graph with other phones than the model's.

    As in Kaldi's scripts, a list may be missing, and disambiguation symbols may differ.
    """

    def phones(path: Path) -> set[tuple[str, ...]]:
        return {tuple(split_words(line)) for _, line in read_lines(path) if not line.startswith("#")}

    if setup.ctc or not (theirs := setup.graph / "phones.txt").exists():
        return
    for ours in (folder / "phones.txt" for folder in (setup.model_folder.path, setup.transition_model.parent)):
        if ours.exists() and phones(ours) != phones(theirs):
            raise InputError(f"{ours} and {theirs} differ: the graph was made for another model")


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
        for name, table in data.subset(keys[:: -(-len(keys) // _SAMPLE)]).items():
            write_map(scratch / name, table.items())
        yield scratch


def _feature_dim(setup: DecodeSetup, data: DataDir) -> int:
    with _sample(data) as folder:
        report = programs.run(*setup.feature_commands(folder), ["feat-to-dim", "ark:-", "ark,t:-"])
    return max(map(int, re.findall(r" (\d+) *$", report, re.MULTILINE)), default=0)
