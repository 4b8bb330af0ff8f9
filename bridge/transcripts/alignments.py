"""An aligned text as subtitles' words, and as a TextGrid for Praat."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from bridge.transcripts.transcript import AlignedWord, Word

# A run this short between heard words is more likely a number, a mark or a mumble than text that was never spoken.
_MOST_KEPT_UNHEARD = 3


def shown_words(alignment: Sequence[AlignedWord]) -> list[Word]:
    """The words for subtitles: those that were heard, and a few between them, which go with a neighbour."""
    words: list[Word] = []
    opening = ""
    for is_heard, run in itertools.groupby(alignment, lambda word: word.start is not None):
        if is_heard:
            for word in run:
                words.append(Word(opening + word.word, word.start or 0, word.end or 0, word.confidence))
                opening = ""
        elif len(unheard := [word.word for word in run]) <= _MOST_KEPT_UNHEARD:
            if words and not words[-1].word.endswith((".", "!", "?")):
                words += [Word(text, words[-1].end, words[-1].end, 0) for text in unheard]
            else:
                opening = " ".join([*unheard, ""])
    return words


def text_grid_lines(alignment: Sequence[AlignedWord], seconds: float) -> Iterator[str]:
    """A TextGrid with a tier of words and one of phones, for a recording of that length."""
    words = [(w.start, w.end, w.word) for w in alignment if w.start is not None and w.end is not None]
    phones = [(phone.start, phone.end, phone.phone) for word in alignment for phone in word.phones]
    seconds = max([round(seconds, 3), 0.001, *(end for _, end, _ in words[-1:])])
    yield from ('File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", f"xmax = {seconds}")
    yield from ("tiers? <exists>", "size = 2", "item []:")
    for number, (name, labelled) in enumerate({"words": words, "phones": phones}.items(), 1):
        intervals = list(_without_gaps(labelled, seconds))
        yield f"    item [{number}]:"
        header = 'class = "IntervalTier"', f'name = "{name}"', "xmin = 0", f"xmax = {seconds}"
        yield from (f"        {line}" for line in (*header, f"intervals: size = {len(intervals)}"))
        for index, (start, end, text) in enumerate(intervals, 1):
            quoted = text.replace('"', '""')
            yield f"        intervals [{index}]:"
            yield from (f"            {line}" for line in (f"xmin = {start}", f"xmax = {end}", f'text = "{quoted}"'))


def _without_gaps(intervals: Iterable[tuple[float, float, str]], seconds: float) -> Iterator[tuple[float, float, str]]:
    """Praat wants a tier to cover the recording, with no interval of no length."""
    time = 0.0
    for start, end, text in [*intervals, (seconds, seconds, "")]:
        if start > time:
            yield time, start, ""
        if end > max(start, time):
            yield max(start, time), end, text
        time = max(time, end)
