"""Transcripts as text, JSON, CTM and subtitles."""

import html
import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from bridge.forward.transcript import Transcript, Word

FORMATS = ("text", "json", "ctm", "srt", "vtt")

# A subtitle has at most two lines of this many characters, and ends at a pause.
_LINE_CHARACTERS = 42
_CUE_SECONDS, _CUE_PAUSE_SECONDS = 7.0, 0.7


class Formatter:
    """Formats the transcripts of one output, in order."""

    def __init__(self, name: str) -> None:
        self._name, self._cue_numbers = name, itertools.count(1)
        self.header = ["WEBVTT", ""] if name == "vtt" else []

    def lines(self, key: str, channel: int | None, transcript: Transcript) -> Iterator[str]:
        """`channel` counts from 1, and is None if the channels were mixed."""
        name = key if channel is None or self._name == "ctm" else f"{key}-{channel}"
        column = re.sub(r"\s", "_", name)
        if not transcript.final and self._name != "json":
            return
        if self._name == "text":
            yield f"{column} {transcript.text}".rstrip(" ")
        elif self._name == "json":
            words = [asdict(word) for word in transcript.words]
            yield json.dumps(
                {"key": name, "text": transcript.text, "final": transcript.final, "words": words}, ensure_ascii=False
            )
        elif self._name == "ctm":
            for w in transcript.words:
                yield f"{column} {channel or 1} {w.start:.3f} {w.end - w.start:.3f} {w.word} {w.confidence:.3f}"
        else:
            for cue in _cues(transcript.words):
                yield from self._cue_lines(cue)

    def _cue_lines(self, cue: Sequence[Word]) -> Iterator[str]:
        yield str(next(self._cue_numbers))
        yield " --> ".join(_clock(time, "," if self._name == "srt" else ".") for time in (cue[0].start, cue[-1].end))
        # Players take <unk> for a tag, and --> for a cue's times.
        yield from (html.escape(line, quote=False) for line in _wrapped(cue))
        yield ""


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        is_late = cue and (word.start - cue[-1].end > _CUE_PAUSE_SECONDS or word.end - cue[0].start > _CUE_SECONDS)
        if is_late or len(_wrapped([*cue, word])) > 2:
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _wrapped(words: Sequence[Word]) -> list[str]:
    text = " ".join(word.word for word in words)
    return textwrap.wrap(text, _LINE_CHARACTERS, break_long_words=False, break_on_hyphens=False)


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
