"""Table specifiers (`ark,s,cs:-`, `ark,scp:a,b`) and the locations that scp files hold."""

import logging
import re
from dataclasses import dataclass

from bridge.errors import InputError

log = logging.getLogger(__name__)

# Kaldi lets a row range overshoot by this much, because segment times are rounded.
_ROW_TOLERANCE = 3


@dataclass(frozen=True)
class Rspecifier:
    """Where a table is read from, and what its reader may assume."""

    rxfilename: str
    is_script: bool
    permissive: bool
    once: bool
    sorted: bool
    called_sorted: bool


@dataclass(frozen=True)
class Wspecifier:
    """Where a table is written. With no `archive`, `script` is read to learn each key's file."""

    archive: str | None
    script: str | None
    binary: bool
    flush: bool
    permissive: bool


def is_rspecifier(text: str) -> bool:
    """Whether an argument that may be a table or a single file is a table."""
    return bool(re.match(r"([a-z]+,)*(ark|scp)(,[a-z]+)*:", text))


def parse_rspecifier(text: str) -> Rspecifier:
    """Parse, for example, `ark,s,cs:gunzip -c a.gz |`."""
    flags, kinds, rest = _split(text, "rspecifier", "b t o no p np s ns cs ncs bg")
    if len(kinds) != 1:
        raise InputError(f"invalid rspecifier {text!r}: expected ark:FILE or scp:FILE")
    permissive, once, is_sorted, called_sorted = (_last(flags, f, f"n{f}") for f in ("p", "o", "s", "cs"))
    return Rspecifier(rest, kinds == ["scp"], permissive, once, is_sorted, called_sorted)


def parse_wspecifier(text: str) -> Wspecifier:
    """Parse, for example, `ark,scp:a.ark,a.scp`."""
    flags, kinds, rest = _split(text, "wspecifier", "b t f nf p")
    names = rest.split(",", 1) if len(kinds) == 2 else [rest]
    if kinds not in (["ark"], ["scp"], ["ark", "scp"]) or len(names) != len(kinds):
        raise InputError(f"invalid wspecifier {text!r}: expected ark:FILE, scp:FILE or ark,scp:FILE,FILE")
    files = dict(zip(kinds, names, strict=True))
    binary = not _last(flags, "t", "b")
    return Wspecifier(files.get("ark"), files.get("scp"), binary, _last(flags, "f", "nf"), "p" in flags)


def split_range(location: str) -> tuple[str, str | None]:
    """Split `a.ark:15[3:5]` into `a.ark:15` and `3:5`."""
    found = re.fullmatch(r"(.+)\[([^\[]*)\]", location)
    return (found[1], found[2]) if found else (location, None)


def split_offset(rxfilename: str) -> tuple[str, int | None]:
    """Split `a.ark:15` into `a.ark` and 15."""
    found = re.fullmatch(r"(.+):([0-9]{1,18})", rxfilename)
    return (found[1], int(found[2])) if found else (rxfilename, None)


def parse_range(text: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The slices for `first:last[,first:last]`, both ends included, in an array of `shape`."""
    size = "x".join(map(str, shape))
    invalid = InputError(f"invalid range [{text}] for size {size}: expected FIRST:LAST, counted from 0")
    parts = text.split(",")
    if len(parts) > len(shape):
        raise invalid
    slices = []
    for part, length, tolerance in zip(parts, shape, (_ROW_TOLERANCE, 0), strict=False):
        found = re.fullmatch(r"\s*(?:([0-9]{1,18})\s*:\s*([0-9]{1,18})|:)\s*", part)
        if not found:
            raise invalid
        first, last = (int(found[1]), int(found[2])) if found[1] else (0, length - 1)
        if not first <= last < length + tolerance or first >= length:
            raise invalid
        if last >= length:
            log.warning("Row range %d:%d goes beyond the number of rows, %d", first, last, length)
        slices.append(slice(first, last + 1))
    return tuple(slices)


def _split(text: str, what: str, allowed: str) -> tuple[list[str], list[str], str]:
    head, colon, rest = text.partition(":")
    words = re.split("[, ]+", head.strip()) if colon else []
    kinds = [word for word in words if word in ("ark", "scp")]
    for word in words:
        if kinds and word not in kinds and word not in allowed.split():
            raise InputError(f"invalid {what} {text!r}: option {word!r} is not one of: {allowed}")
    return words, kinds, rest.strip()


def _last(flags: list[str], on: str, off: str) -> bool:
    return next((flag == on for flag in reversed(flags) if flag in (on, off)), False)
