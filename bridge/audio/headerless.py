"""Telephone systems' audio that has no header, so that only a file's ending says what it is."""

from pathlib import Path

_NARROW = {"sample_rate": "8000"}
# For each ending: FFmpeg's name for the format, and its options.
HEADERLESS: dict[str, tuple[str, dict[str, str]]] = {
    "gsm": ("gsm", {}),
    "g722": ("g722", {}),
    "g729": ("g729", {}),
    **dict.fromkeys(["ulaw", "ul"], ("mulaw", _NARROW)),
    **dict.fromkeys(["alaw", "al"], ("alaw", _NARROW)),
    "sln": ("s16le", _NARROW),
    "sln16": ("s16le", {"sample_rate": "16000"}),
}


def headerless_kind(path: Path) -> str:
    """The key of HEADERLESS that a file's name ends in; empty if none."""
    return ending if (ending := path.suffix[1:].lower()) in HEADERLESS else ""
