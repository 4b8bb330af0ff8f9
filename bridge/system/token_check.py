"""Notice that a CTC graph was made for other tokens than the model's, which gives nonsense and no error."""

import contextlib
from collections.abc import Iterable, Sequence

from bridge.ctc.graph import CtcGraph
from bridge.ctc.greedy import Greedy
from bridge.errors import InputError, error_context
from bridge.kaldi.tokens import read_tokens
from bridge.system.setup import DecodeSetup, ModelSetup

SAMPLE_UTTERANCES = 8
_MOST_KEPT = 32


class TokenCheck:
    """The tests of one system. For one that has no CTC graph, `of` gives None."""

    def __init__(self, setup: DecodeSetup, graph: CtcGraph) -> None:
        self._folder, self._alphabet, self._greedy = setup.model_folder, graph.alphabet, Greedy(graph)
        network = setup.model_folder.network
        self._subject = f"the tokens of {setup.graph} do not fit {network} (or say --trust-tokens)"
        self._kept: list[Sequence[int]] = []
        self._passed_together = 0

    @classmethod
    def of(cls, setup: ModelSetup) -> "TokenCheck | None":
        """The tests, unless there is nothing to test or the user vouches for the tokens."""
        if isinstance(setup, DecodeSetup) and setup.ctc and not setup.trust_tokens:
            return cls(setup, setup.ctc)
        return None

    def check_paths(self, paths: Iterable[Sequence[int]]) -> None:
        """Refuse the tokens by the model's best column for each frame of some utterances."""
        paths = list(paths)
        with error_context(self._subject):
            self._greedy.check(paths)
        self._kept += paths[: max(_MOST_KEPT - len(self._kept), 0)]

    def check_together(self) -> None:
        """Refuse the tokens by the first paths that passed, since each may have been too short to tell by."""
        if len(paths := self._kept[:]) > self._passed_together:
            with error_context(self._subject):
                self._greedy.check(paths)
            self._passed_together = len(paths)

    def check_folder(self) -> None:
        """Refuse the tokens if the model's folder lists as many, but others."""
        listed: Sequence[str] = ()
        if path := self._folder.tokens:
            with contextlib.suppress(InputError):  # a vocab.txt may be anything
                listed = read_tokens(path)
        tokens = self._alphabet.tokens
        if len(listed) == len(tokens) and (column := self._alphabet.first_difference(listed)) is not None:
            ours, theirs = tokens[column], listed[column]
            raise InputError(f"{self._subject}: token {column} is {ours!r}, but {theirs!r} in {path}")
