"""Check that a model, its priors and tokens, a transition model and a graph were made for each other."""

from pathlib import Path

from bridge.errors import InputError
from bridge.kaldi.objects import open_object
from bridge.kaldi.text import read_lines, split_words
from bridge.model.layout import VOSK, VOSK_FLAT
from bridge.system.setup import DecodeSetup


def check_outputs(setup: DecodeSetup) -> None:
    """Refuse phones, tokens or a number of outputs that do not agree."""
    model, description = setup.model_folder.network, setup.description
    _check_phones(setup)
    if not (outputs := description.output_dim):
        return
    if setup.ctc:
        tokens = setup.ctc.alphabet.tokens
        if len(tokens) != outputs:
            raise InputError(f"{setup.graph} was made for {len(tokens)} tokens, but {model} has {outputs} outputs")
        if (column := setup.ctc.alphabet.first_difference(description.tokens)) is not None:
            ours, theirs = tokens[column], description.tokens[column]
            raise InputError(f"token {column} is {ours!r} in {setup.graph}, but {theirs!r} in {model}")
    if (pdfs := setup.transitions.pdf_count) != outputs:
        raise InputError(f"{setup.transition_model} has {pdfs} pdfs, but {model} has {outputs} outputs")
    if setup.counts:
        with open_object(setup.counts) as reader:
            if (counts := len(reader.array(1))) != outputs:
                raise InputError(f"it has {counts} counts, but {model} has {outputs} outputs")


def _check_phones(setup: DecodeSetup) -> None:
    """Refuse a graph with other phones than the model's.

    As in Kaldi's scripts, a list may be missing, and disambiguation symbols may differ.
    """

    def phones(path: Path) -> set[tuple[str, ...]]:
        return {tuple(split_words(line)) for _, line in read_lines(path) if not line.startswith("#")}

    is_vosks_own = setup.model_folder.layout in (VOSK, VOSK_FLAT) and setup.graph == setup.model_folder.graph
    if setup.ctc or is_vosks_own or not (theirs := setup.graph / "phones.txt").exists():
        return
    for ours in (folder / "phones.txt" for folder in (setup.model_folder.path, setup.transition_model.parent)):
        if ours.exists() and phones(ours) != phones(theirs):
            raise InputError(f"{ours} and {theirs} differ: the graph was made for another model")
