"""The audio files that a command's arguments stand for, each with a key of its own."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bridge.audio.headerless import HEADERLESS
from bridge.errors import InputError, error_context
from bridge.transcripts.formats import as_column

_AUDIO_ENDINGS = {
    *("3g2", "3ga", "3gp", "3gpp", "aac", "ac3", "adts", "aif", "aifc", "aiff", "amr", "ape", "asf", "au", "avi"),
    *("awb", "bwf", "caf", "dss", "dts", "eac3", "f4a", "flac", "flv", "m2ts", "m4a", "m4b", "m4r", "m4v", "mka"),
    *("mkv", "mov", "mp2", "mp3", "mp4", "mpc", "mpeg", "mpg", "mpga", "mts", "mxf", "nist", "oga", "ogg", "ogv"),
    *("oma", "opus", "qcp", "ra", "rf64", "rm", "shn", "snd", "sph", "spx", "ts", "tta", "vob", "voc", "w64", "wav"),
    *("wav49", "wave", "weba", "webm", "wma", "wmv", "wv", *HEADERLESS),
}


class Input(NamedTuple):
    """An audio file, and the name of its result."""

    path: Path
    key: str
    """Its name without the ending, after the folders that lead to it from the one that was named."""


def find_inputs(arguments: Sequence[Path]) -> list[Input]:
    """Each file, and the audio at any depth in each folder. Files that would share a key get longer ones."""
    found: list[tuple[Path, Path]] = []
    for argument in arguments:
        if str(argument) == "-" or not argument.is_dir():
            found.append((argument, Path(argument.name)))
            continue
        with error_context(str(argument)):
            if not (inside := [(path, path.relative_to(argument)) for path in _audio_in(argument, set())]):
                raise InputError("expected audio files in it, with endings such as .wav, .mp3 or .m4a")
        found += inside
    names = {os.path.abspath(path): name for path, name in reversed(found)}
    keys = _distinct_keys(dict(reversed(names.items())))
    return [Input(path, keys[os.path.abspath(path)]) for path, _ in found]


def _audio_in(folder: Path, above: set[str]) -> Iterator[Path]:
    """Links are followed, unless they lead in a circle. Hidden files, such as those that macOS adds, are left out."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir():
            with error_context(entry.name):
                yield from _audio_in(folder / entry.name, above | {real})
        elif os.path.splitext(entry.name)[1][1:].lower() in _AUDIO_ENDINGS:
            yield folder / entry.name


def _distinct_keys(names: dict[str, Path]) -> dict[str, str]:
    """For each absolute path, its name without the ending. Where those clash: with folders, then with endings too."""
    keys = {path: os.path.splitext(name)[0] for path, name in names.items()}
    for paths in _clashing(keys):
        common = os.path.commonpath([path.removesuffix(str(names[path])) or "/" for path in paths])
        keys |= {path: os.path.splitext(os.path.relpath(path, common))[0] for path in paths}
    for paths in _clashing(keys):
        keys |= {path: keys[path] + os.path.splitext(path)[1] for path in paths}
    while groups := _clashing(keys):
        keys |= {path: f"{keys[path]}~{n}" for paths in groups for n, path in enumerate(paths[1:], 2)}
    return keys


def _clashing(keys: dict[str, str]) -> list[list[str]]:
    """The groups of paths whose keys look alike."""
    counts, groups = Counter(map(as_column, keys.values())), defaultdict(list)
    for path, key in keys.items():
        if counts[as_column(key)] > 1:
            groups[as_column(key)].append(path)
    return list(groups.values())
