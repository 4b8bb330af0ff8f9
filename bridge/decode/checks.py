"""Checks before any job starts."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bridge.ctc.greedy import Greedy
from bridge.decode.data import Data
from bridge.decode.scoring import read_paths
from bridge.decode.system import System
from bridge.errors import InputError, naming
from bridge.files import scratch_folder
from bridge.kaldi import programs
from bridge.kaldi.objects import open_object
from bridge.kaldi.records import Fetcher
from bridge.kaldi.text import read_lines, split_words, write_map

_SAMPLE = 8


def check_sizes(system: System, data: Data) -> None:
    """The features, i-vectors, model, priors, tokens and transition model must agree."""
    model, description = system.experiment.network, system.description
    columns = 0 if description.sample_rate else _feature_dim(system, data)
    if columns and description.input_dim not in (0, columns):
        steps = ", ".join(str(command[0]) for command in system.feature_commands(Path())[1:])
        raise InputError(
            f"{data.folder / 'feats.scp'} has {columns} columns{f' after {steps}' if steps else ''}, "
            f"but {model}{f' with {system.transform}' if system.transform else ''} takes {description.input_dim}"
        )
    _check_ivectors(system, data)
    _check_phones(system)
    if not (outputs := description.output_dim):
        return
    if system.ctc:
        tokens = system.ctc.alphabet.tokens
        if len(tokens) != outputs:
            raise InputError(f"{system.graph} was made for {len(tokens)} tokens, but {model} has {outputs} outputs")
        for column, (ours, theirs) in enumerate(zip(tokens, description.tokens, strict=False)):
            if ours != theirs:
                raise InputError(f"token {column} is {ours!r} in {system.graph}, but {theirs!r} in {model}")
    if (pdfs := system.pdf_count) != outputs:
        raise InputError(f"{system.transition_model} has {pdfs} pdfs, but {model} has {outputs} outputs")
    if system.counts:
        with open_object(system.counts) as reader:
            if (counts := len(reader.array(1))) != outputs:
                raise InputError(f"it has {counts} counts, but {model} has {outputs} outputs")


def check_tokens(system: System, data: Data, forward_options: Sequence[str]) -> None:
    """Run a CTC model on a few utterances. With the wrong tokens or blank, a decode gives nonsense and no error."""
    if not system.ctc:
        return
    with _sample(data) as folder:
        # Only the greedy paths are wanted, and with the wrong tokens a wide beam might search for minutes.
        narrow = ("--max-active=50", "--min-active=50", "--lattice-beam=0.1", "--determinize-lattice=false")
        programs.run(system.decode_command(folder, *forward_options, *narrow))
        paths = read_paths(folder / "greedy.int")
    with naming(f"the tokens of {system.graph} do not fit {system.experiment.network} (or say --trust-tokens)"):
        Greedy(system.ctc).check(paths.values())


def _check_phones(system: System) -> None:
    """As in Kaldi's scripts: a list may be missing, and disambiguation symbols may differ."""

    def phones(path: Path) -> set[tuple[str, ...]]:
        return {tuple(split_words(line)) for _, line in read_lines(path) if not line.startswith("#")}

    if system.ctc or not (theirs := system.graph / "phones.txt").exists():
        return
    for ours in (folder / "phones.txt" for folder in (system.experiment.folder, system.transition_model.parent)):
        if ours.exists() and phones(ours) != phones(theirs):
            raise InputError(f"{ours} and {theirs} differ: the graph was made for another model")


def _check_ivectors(system: System, data: Data) -> None:
    model, expected = system.experiment.network, system.description.ivector_dim
    if not system.ivectors:
        if expected:
            raise InputError(f"{model} takes i-vectors of {expected} dimensions: name their folder with --ivectors")
        return
    table = data.tables["ivector_online.scp"]
    if (location := next((table[key] for key in data.keys if key in table), None)) is None:
        raise InputError(f"{system.ivectors} has no i-vector for any utterance of {data.folder}")
    with Fetcher(2) as fetcher:
        if (found := fetcher.fetch(location).shape[1]) != expected:
            raise InputError(
                f"the i-vectors in {system.ivectors} have {found} dimensions, but {model} takes {expected}"
            )
    ids = [folder / "final.ie.id" for folder in (system.experiment.folder, system.ivectors)]
    if all(path.exists() for path in ids) and len({str([line for _, line in read_lines(path)]) for path in ids}) > 1:
        raise InputError(f"{ids[0]} and {ids[1]} differ: the i-vectors come from another extractor")


@contextmanager
def _sample(data: Data) -> Iterator[Path]:
    """The tables of a few utterances from all over the data, which have CMVN statistics if any do."""
    cmvn, speakers = data.tables.get("cmvn.scp", {}), data.tables["utt2spk"]
    keys = [key for key in data.keys if speakers[key] in cmvn] or data.keys
    with scratch_folder() as scratch:
        for name, table in data.subset(keys[:: -(-len(keys) // _SAMPLE)]).items():
            write_map(scratch / name, table.items())
        yield scratch


def _feature_dim(system: System, data: Data) -> int:
    with _sample(data) as folder:
        report = programs.run(*system.feature_commands(folder), ["feat-to-dim", "ark:-", "ark,t:-"])
    return max(map(int, re.findall(r" (\d+) *$", report, re.MULTILINE)), default=0)
