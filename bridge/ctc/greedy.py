"""Read a CTC model's best token of each frame as words, with no language model."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from bridge.ctc.graph import CtcGraph
from bridge.errors import InputError
from bridge.transcripts.scripts import is_unspaced

# A model and tokens that belong together are far above these; ones that do not are near zero.
_LEAST_BLANK_SHARE = 0.05
_LEAST_KNOWN_SHARE = 0.25
_ENOUGH_TOKENS = 30
_LONGEST_WORD = 30


class Greedy:
    """Greedy CTC decoding of paths, which are the best column of each frame."""

    def __init__(self, graph: CtcGraph) -> None:
        self._alphabet, self._words = graph.alphabet, graph.words
        self._has_lexicon = graph.has_lexicon
        # Unknown words are given the case of the known ones, as `mkgraph` does the other way round.
        vocabulary = "".join(graph.words.values())
        self._recase = str.lower if vocabulary.islower() else str.upper if vocabulary.isupper() else str

    def transcript(self, path: Sequence[int]) -> str:
        """The words of `path`."""
        return " ".join(word for word, _ in self.words(path))

    def words(self, path: Sequence[int]) -> list[tuple[str, list[range]]]:
        """Each word of `path`, with the frames of each of its tokens."""
        alphabet, spans, end = self._alphabet, [], 0
        for column, run in itertools.groupby(path):
            start, end = end, end + len(list(run))
            if column not in (alphabet.blank, alphabet.separator):
                spans.append(range(start, end))
        frames, words = iter(spans), []
        for group in self._groups(path):
            word = self._word(group) or self._recase(self._letters(group).removeprefix(alphabet.word_mark))
            words.append((word, list(itertools.islice(frames, len(group)))))
        return [entry for entry in words if entry[0]]

    def check(self, paths: Iterable[Sequence[int]]) -> None:
        """Refuse paths that show that the tokens or the blank are not the model's."""
        paths, tokens, blank = list(paths), self._alphabet.tokens, self._alphabet.blank
        columns = Counter(column for path in paths for column in path)
        commonest, count = (columns.most_common(1) or [(blank, 0)])[0]
        if columns[blank] < _LEAST_BLANK_SHARE * columns.total() < count and columns.total() >= _ENOUGH_TOKENS:
            raise InputError(
                f"the blank, {tokens[blank]} in column {blank}, wins {columns[blank] / columns.total():.0%} of "
                f"frames, and {tokens[commonest]} in column {commonest} wins {count / columns.total():.0%}: "
                "expected the blank to be common"
            )
        groups = [group for path in paths for group in self._groups(path)]
        total, known = sum(map(len, groups)), sum(len(group) for group in groups if self._word(group))
        if total >= _ENOUGH_TOKENS and known < _LEAST_KNOWN_SHARE * total:
            raise InputError(
                f"only {known / total:.0%} of the model's best tokens spell words of the graph; "
                f"they read {self.transcript(max(paths, key=len))[:80]!r}"
            )

    def _letters(self, group: Sequence[str]) -> str:
        return self._alphabet.byte_tokens.decode("".join(map(self._alphabet.letters, group)))

    def _word(self, group: Sequence[str]) -> str | None:
        text = " ".join(group) if self._has_lexicon else self._letters(group)
        marked = self._alphabet.word_mark + text if is_unspaced(text[0]) else text
        return self._words.get(text) or self._words.get(marked)

    def _groups(self, path: Sequence[int]) -> list[list[str]]:
        """The tokens of each word."""
        alphabet = self._alphabet
        tokens = [alphabet.tokens[column] for column, _ in itertools.groupby(path) if column != alphabet.blank]
        runs: list[list[str]] = [[]]
        for before, token in itertools.pairwise([" ", *tokens]):
            if alphabet.parts_words(before, token):
                runs.append([])
            if alphabet.index[token] != alphabet.separator:
                runs[-1].append(token)
        if alphabet.byte_tokens.marks_every_character:
            runs = self._without_false_marks(runs)
        has_no_marks = [not alphabet.word_mark or any(map(is_unspaced, self._letters(run))) for run in runs]
        groups = (self._segment(run) if is_open else [run] for run, is_open in zip(runs, has_no_marks, strict=True))
        return [group for each in groups for group in each if group]

    def _without_false_marks(self, runs: list[list[str]]) -> list[list[str]]:
        """Join the runs of tokens whose word mark stands between two characters of a script without spaces."""
        joined: list[list[str]] = []
        before = ""
        for run in runs:
            text = self._letters(run).removeprefix(self._alphabet.word_mark)
            if is_unspaced(before[-1:]) and is_unspaced(text[:1]):
                joined[-1] += run
            else:
                joined.append(run)
            before = text
        return joined

    def _segment(self, tokens: list[str]) -> list[list[str]]:
        """Where words have no marks: the cut with the fewest tokens outside words, and then the fewest words."""
        best = [(0, 0, 0)]  # for each prefix: tokens left over, words, and where its last group starts
        for end in range(1, len(tokens) + 1):
            starts = [s for s in range(max(end - _LONGEST_WORD, 0), end) if self._word(tokens[s:end])]
            left_over = (best[-1][0] + 1, best[-1][1], end - 1)
            best.append(min([left_over, *((best[s][0], best[s][1] + 1, s) for s in starts)]))
        groups, end = [], len(tokens)
        while end:
            groups.append(tokens[best[end][2] : end])
            end = best[end][2]
        # A run of leftovers is one unknown word.
        runs = itertools.groupby(reversed(groups), lambda group: self._word(group) is not None)
        return [g for is_known, run in runs for g in (run if is_known else [[t for r in run for t in r]])]
