"""Transcripts as text, JSON, CTM and subtitles."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from bridge.asr.subtitles import cue_lines, cues
from bridge.forward.transcript import Transcript
from bridge.kaldi.text import printable

# Each format, and the ending of its files.
FORMATS = {"text": ".txt", "json": ".json", "ctm": ".ctm", "srt": ".srt", "vtt": ".vtt"}
SUBTITLES = ("srt", "vtt")


def as_column(key: str) -> str:
    """A key as one field of a line."""
    return re.sub(r"\s", "_", key)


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
            elif self._name == "json":
                words = [asdict(word) | {"word": printable(word.word)} for word in transcript.words]
                fields = {"key": printable(name), "text": printable(transcript.text), "final": transcript.final}
                yield json.dumps(fields | {"words": words}, ensure_ascii=False)
            else:
                for w in transcript.words:
                    yield f"{as_column(key)} {channel} {w.start:.3f} {w.end - w.start:.3f} {w.word} {w.confidence:.3f}"

    def _subtitles(self, transcripts: Sequence[Transcript]) -> Iterator[str]:
        labels = (f"Channel {n}: " if self._split_channels else "" for n in range(1, len(transcripts) + 1))
        found = [cue for each, label in zip(transcripts, labels, strict=True) for cue in cues(each.words, label)]
        # A live stream's last cue was made long enough to read before this one was known.
        earliest = self._shown_until
        for cue in sorted(found, key=lambda cue: cue.start):
            self._cue_count, self._shown_until = self._cue_count + 1, max(cue.end, earliest)
            shown = cue._replace(start=max(cue.start, earliest), end=self._shown_until)
            yield from cue_lines(self._cue_count, shown, is_vtt=self._name == "vtt")
