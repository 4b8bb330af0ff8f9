"""Transcripts as text, JSON, CTM and subtitles."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from bridge.kaldi.text import printable
from bridge.transcripts.alignments import shown_words, text_grid_lines
from bridge.transcripts.subtitles import cue_lines, cues
from bridge.transcripts.transcript import AlignedWord, Transcript, Word

# Each format, and the ending of its files.
FORMATS = {"text": ".txt", "json": ".json", "ctm": ".ctm", "srt": ".srt", "vtt": ".vtt"}
SUBTITLES = ("srt", "vtt")
TEXT_GRID = "textgrid"
"""One more format, for an aligned text."""


def as_column(key: str) -> str:
    """A key as one field of a line."""
    return re.sub(r"\s", "_", key)


def ctm_lines(key: str, channel: int, words: Iterable[Word], *, has_confidences: bool = True) -> Iterator[str]:
    """The lines of a CTM file."""
    for word in words:
        confidence = f" {word.confidence:.3f}" if has_confidences else ""
        yield f"{key} {channel} {word.start:.3f} {word.end - word.start:.3f} {word.word}{confidence}"


def word_objects(words: Iterable[Word | AlignedWord]) -> list[dict[str, object]]:
    """Words as JSON has them."""
    return [_fields(word) | {"word": printable(word.word)} for word in words]


def _fields(word: Word | AlignedWord) -> dict[str, object]:
    if isinstance(word, AlignedWord):
        return asdict(word)
    # A live stream gives all its words so far several times a second, and asdict is ten times as slow.
    return {"word": word.word, "start": word.start, "end": word.end, "confidence": word.confidence}


class Formatter:
    """Formats the transcripts of one output, in order."""

    def __init__(self, name: str, *, split_channels: bool = False) -> None:
        self._name, self._split_channels = name, split_channels
        self._cue_count, self._shown_until = 0, 0.0
        self.header = ["WEBVTT", ""] if name == "vtt" else []

    def lines(self, key: str, transcripts: Sequence[Transcript]) -> Iterator[str]:
        """The lines for a recording's transcripts, one for each channel; or for the next result of a live stream."""
        if self._name != "json" and not all(transcript.final for transcript in transcripts):
            return
        if self._name in SUBTITLES:
            yield from self._subtitles(transcripts)
            return
        for channel, transcript in enumerate(transcripts, 1):
            name = f"{key}-{channel}" if self._split_channels else key
            if self._name == "text":
                yield f"{as_column(name)} {transcript.text}".rstrip(" ")
            elif self._name == TEXT_GRID:
                yield from text_grid_lines(transcript.alignment, transcript.seconds)
            elif self._name == "json":
                fields = {"key": printable(name), "text": printable(transcript.text), "final": transcript.final}
                fields["words"] = word_objects(transcript.alignment or transcript.words)
                if transcript.alternatives:
                    fields["alternatives"] = [
                        {"text": printable(each.text), "words": word_objects(each.words), "score": each.score}
                        for each in transcript.alternatives
                    ]
                yield json.dumps(fields, ensure_ascii=False)
            else:
                yield from ctm_lines(as_column(key), channel, transcript.words)

    def _subtitles(self, transcripts: Sequence[Transcript]) -> Iterator[str]:
        labels = (f"Channel {n}: " if self._split_channels else "" for n in range(1, len(transcripts) + 1))
        found = [
            cue
            for each, label in zip(transcripts, labels, strict=True)
            for cue in cues(shown_words(each.alignment) or each.words, label)
        ]
        # A live stream's last cue was made long enough to read before this one was known.
        earliest = self._shown_until
        for cue in sorted(found, key=lambda cue: cue.start):
            self._cue_count, self._shown_until = self._cue_count + 1, max(cue.end, earliest)
            shown = cue._replace(start=max(cue.start, earliest), end=self._shown_until)
            yield from cue_lines(self._cue_count, shown, is_vtt=self._name == "vtt")
