"""The tables of `wer_details`: which words were wrong, by utterance, by speaker and by word."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from bridge.kaldi.text import split_words, to_bytes
from bridge.lattice.edits import align_words

_NO_WORD = "***"
_OPERATIONS = {"C": "correct", "S": "substitution", "I": "insertion", "D": "deletion"}
_SPEAKER_COLUMNS = ("#SENT", "#WORD", "Corr", "Sub", "Ins", "Del", "Err", "S.Err")
_LEAST_SPEAKER_WIDTH, _MOST_WORD_WIDTH = 15, 16
# Kaldi sorts words with `sort -i` in the C locale, which passes over these.
_UNPRINTABLE = bytes([*range(32), *range(127, 256)])


class Details:
    """Aligns the transcripts with their references."""

    def __init__(self, references: Mapping[str, str], transcripts: Mapping[str, str]) -> None:
        self._aligned = {
            key: [_with_operation(*pair) for pair in align_words(split_words(said), split_words(transcripts[key]))]
            for key, said in references.items()
            if key in transcripts
        }

    def per_utterance(self) -> Iterator[str]:
        """Each utterance's reference, transcript and operations in columns, and its counts of the four operations."""
        for key, columns in self._aligned.items():
            for row, name in enumerate(("ref", "hyp", "op")):
                cells = (_centred(column[row], max(map(len, column))) for column in columns)
                yield f"{key} {name:<3}  {'  '.join(cells)}"
            yield f"{key} #csid {' '.join(map(str, self._counts(key)))}"

    def per_speaker(self, speakers: Mapping[str, str]) -> Iterator[str]:
        """The counts and percentages of each speaker, and of all. An utterance with no speaker is its own."""
        rows = defaultdict(list)
        for key in self._aligned:
            correct, substituted, inserted, deleted = counts = self._counts(key)
            errors = substituted + inserted + deleted
            rows[speakers.get(key, key)].append((1, correct + substituted + deleted, *counts, errors, int(errors > 0)))
        width = max([_LEAST_SPEAKER_WIDTH, *map(len, speakers.values())])
        yield " ".join([f"{'SPEAKER':<{width}} id ", *(f"{name:>10}" for name in _SPEAKER_COLUMNS)])
        for name, own in [*sorted(rows.items()), ("SUM", list(itertools.chain(*rows.values())))]:
            count, words, *others, wrong = totals = list(map(sum, zip(*own, strict=True)))
            yield " ".join([f"{name:<{width}} raw", *(f"{total:10d}" for total in totals)])
            if words:
                shares = [*(100 * total / words for total in others), 100 * wrong / count]
                yield " ".join(
                    [f"{name:<{width}} sys {count:10d} {words:10d}", *(f"{share:10.2f}" for share in shares)]
                )

    def per_word(self) -> list[str]:
        """How often each word was right, or taken for each other one: by operation, and then most often first."""
        counts = Counter(column for columns in self._aligned.values() for column in columns)
        width = min(max(len(word) for column in counts for word in column), _MOST_WORD_WIDTH)
        digits, rows = len(str(max(counts.values()))), []
        for (said, heard, operation), count in counts.items():
            line = f"{_OPERATIONS[operation]:<14}{said:>{width}}    {heard:>{width}}    {count:{digits}d}"
            words = (to_bytes(word).translate(None, _UNPRINTABLE) for word in (said, heard))
            rows.append(((_OPERATIONS[operation], -count, *words), line))
        return [line for _, line in sorted(rows)]

    def _counts(self, key: str) -> list[int]:
        operations = [operation for *_, operation in self._aligned[key]]
        return list(map(operations.count, _OPERATIONS))


def _with_operation(said: str, heard: str) -> tuple[str, str, str]:
    operation = "C" if said == heard else "S" if said and heard else "D" if said else "I"
    return said or _NO_WORD, heard or _NO_WORD, operation


def _centred(word: str, width: int) -> str:
    """An odd space goes on the left."""
    return (word + " " * ((width - len(word)) // 2)).rjust(width)
