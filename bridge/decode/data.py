"""A Kaldi data folder, read once and written out clean for each job."""

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bridge.errors import InputError
from bridge.kaldi.specifiers import split_offset, split_range
from bridge.kaldi.streams import is_file_name
from bridge.kaldi.text import read_map, to_bytes, write_map

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    """Utterances in Kaldi's order, with the tables that decoding them needs."""

    folder: Path
    feats: dict[str, str]
    speakers: dict[str, str]
    cmvn: dict[str, str]
    references: dict[str, str] | None

    @classmethod
    def read(cls, folder: Path, *, needs_cmvn: bool) -> Self:
        """Without utt2spk, each utterance is its own speaker."""
        feats = read_scp(folder / "feats.scp")
        if not feats:
            raise InputError(f"{folder / 'feats.scp'}: expected at least one utterance")
        feats = {key: feats[key] for key in sorted(feats, key=to_bytes)}
        known = read_map(folder / "utt2spk") if (folder / "utt2spk").exists() else {}
        speakers = {key: known.get(key, key) for key in feats}
        cmvn = read_scp(folder / "cmvn.scp") if needs_cmvn else {}
        references = read_map(folder / "text", allow_empty=True) if (folder / "text").exists() else None
        return cls(folder, feats, speakers, cmvn, references)

    def split(self, jobs: int, *, by_speaker: bool) -> list[list[str]]:
        """At most `jobs` lists of keys, none empty, of about equal length."""
        groups: dict[str, list[str]] = {}
        for key in self.feats:
            groups.setdefault(self.speakers[key] if by_speaker else key, []).append(key)
        ordered = list(groups.values())
        jobs = min(jobs, len(ordered))
        edges = [len(ordered) * job // jobs for job in range(jobs + 1)]
        return [[key for group in ordered[a:b] for key in group] for a, b in itertools.pairwise(edges)]

    def write_subset(self, keys: list[str], folder: Path) -> None:
        """Write the tables for `keys` into `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        utterances: dict[str, list[str]] = {}
        for key in keys:
            utterances.setdefault(self.speakers[key], []).append(key)
        speakers = sorted(utterances, key=to_bytes)
        write_map(folder / "feats.scp", ((key, self.feats[key]) for key in keys))
        write_map(folder / "utt2spk", ((key, self.speakers[key]) for key in keys))
        write_map(folder / "spk2utt", ((speaker, " ".join(utterances[speaker])) for speaker in speakers))
        write_map(folder / "cmvn.scp", ((s, self.cmvn[s]) for s in speakers if s in self.cmvn))


def read_scp(path: Path) -> dict[str, str]:
    """An scp file's entries.

    Relative paths start from the current folder, as in Kaldi. If they lead nowhere from there, they
    start from the recipe's folder, which is one of those above the file.
    """
    entries = read_map(path)
    relative = {key for key, value in entries.items() if is_file_name(value) and not value.startswith("/")}
    if not relative:
        return entries
    sample = split_offset(split_range(entries[min(relative)])[0])[0]
    root = next((folder for folder in path.absolute().parents if (folder / sample).is_file()), None)
    if Path(sample).exists() or root is None:
        return entries
    log.info("The paths in %s start from %s", path, root)
    return {key: f"{root}/{value}" if key in relative else value for key, value in entries.items()}
