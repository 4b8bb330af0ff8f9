"""Lay timed words out as subtitles: SubRip and WebVTT."""

import html
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bridge.transcripts.scripts import is_unspaced
from bridge.transcripts.transcript import Word

_LINE_COLUMNS, _MOST_LINES = 42, 2
_SHORTEST_SECONDS, _LONGEST_SECONDS, _PAUSE_SECONDS = 1.0, 7.0, 0.7
# SubRip has no escapes. Players take <unk> for a tag, { and \ for styles, --> for a cue's times, and some &lt; for <.
# A space of no width within each keeps it text.
_SRT_MARKUP = re.compile(r"[<{\\]|--(?=>)|&(?=#?\w+;)")


class Cue(NamedTuple):
    """One subtitle."""

    start: float
    end: float
    lines: list[str]


def cue_words(words: Sequence[Word], label: str = "") -> list[list[Word]]:
    """The words of each of a speaker's subtitles, which end at pauses and have room for `label`."""
    groups: list[list[Word]] = []
    for word in itertools.chain.from_iterable(map(_pieces, words)):
        if not groups or _is_late(groups[-1], word) or len(_wrapped([*groups[-1], word], label)) > _MOST_LINES:
            groups.append([])
        groups[-1].append(word)
    return groups


def cues(words: Sequence[Word], label: str = "") -> list[Cue]:
    """One speaker's subtitles, each of which begins with `label`. They last long enough to read."""
    groups = cue_words(words, label)
    limits = [*(group[0].start for group in groups[1:]), math.inf]
    return [
        Cue(group[0].start, max(group[-1].end, min(group[0].start + _SHORTEST_SECONDS, limit)), _wrapped(group, label))
        for group, limit in zip(groups, limits, strict=False)
    ]


def cue_lines(number: int, cue: Cue, *, is_vtt: bool) -> list[str]:
    """A cue as it stands in a file."""
    times = " --> ".join(_clock(time, "." if is_vtt else ",") for time in (cue.start, cue.end))
    text = (html.escape(line, quote=False) if is_vtt else _SRT_MARKUP.sub("\\g<0>\u200b", line) for line in cue.lines)
    return [str(number), times, *text, ""]


def _is_late(group: Sequence[Word], word: Word) -> bool:
    return word.start - group[-1].end > _PAUSE_SECONDS or word.end - group[0].start > _LONGEST_SECONDS


def _pieces(word: Word) -> Iterator[Word]:
    """A model that marks no words gives a whole sentence as one. In a script without spaces, that may be broken."""
    if _columns(word.word) <= _LINE_COLUMNS // 2:
        yield word
        return
    text, seconds = word.word, (word.end - word.start) / len(word.word)
    breaks = (at for at in range(1, len(text)) if _joins(text[at - 1], text[at]) and _columns(text[at]))
    for start, end in itertools.pairwise([0, *breaks, len(text)]):
        yield Word(text[start:end], word.start + start * seconds, word.start + end * seconds, word.confidence)


def _wrapped(words: Sequence[Word], label: str) -> list[str]:
    lines = [label + words[0].word]
    for word in words[1:]:
        longer = lines[-1] + ("" if _joins(lines[-1][-1], word.word[0]) else " ") + word.word
        if _columns(longer) <= _LINE_COLUMNS:
            lines[-1] = longer
        else:
            lines.append(word.word)
    return lines


def _joins(before: str, after: str) -> bool:
    """Whether two characters stand with no space between them, though they are of different words."""
    return all(is_unspaced(each) or unicodedata.east_asian_width(each) == "F" for each in (before, after))


def _columns(text: str) -> int:
    """The room that `text` takes. A Chinese character is twice as wide as a Latin one, and an accent takes none."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if unicodedata.category(c) != "Mn")


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
