"""A Kaldi data folder, read once and written out clean for each job."""

import itertools
import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bridge.errors import InputError
from bridge.kaldi.streams import file_of
from bridge.kaldi.text import read_map, split_key, to_bytes
from bridge.scoring.confidences import read_frame_shift
from bridge.system.setup import ModelSetup

log = logging.getLogger(__name__)

TextTable = dict[str, str]


@dataclass(frozen=True)
class DataDir:
    """A data folder: its utterances in Kaldi's order, and by file name the tables that decoding them needs."""

    folder: Path
    keys: list[str]
    tables: dict[str, TextTable]
    references: TextTable | None
    needs_features: bool
    """Whether features are to be made from wav.scp."""
    frame_shift: float
    """Of the features, in seconds."""

    @classmethod
    def read(cls, folder: Path, setup: ModelSetup, *, prefers_audio: bool = False) -> Self:
        """Read a data folder. Without utt2spk, each utterance is its own speaker."""
        needs_features = not setup.description.sample_rate if prefers_audio else _needs_features(folder, setup)
        waveforms, ivectors = needs_features or bool(setup.description.sample_rate), setup.ivectors
        main = "wav.scp" if waveforms else "feats.scp"
        tables = {main: read_scp(folder / main)}
        if waveforms and (folder / "segments").exists():
            tables[main := "segments"] = read_map(folder / "segments")
        if not (keys := sorted(tables[main], key=to_bytes)):
            raise InputError(f"{folder / main}: expected at least one utterance")
        speakers = read_map(folder / "utt2spk") if (folder / "utt2spk").exists() else {}
        tables["utt2spk"] = {key: speakers.get(key, key) for key in keys}
        if setup.cmvn is not None and not waveforms:
            tables["cmvn.scp"] = read_scp(folder / "cmvn.scp")
        if ivectors:
            tables["ivector_online.scp"] = read_scp(ivectors / "ivector_online.scp")
        references = _read_references(folder / "text", tables["utt2spk"]) if (folder / "text").exists() else None
        return cls(folder, keys, tables, references, needs_features, read_frame_shift(folder))

    def split(self, jobs: int, *, by_speaker: bool) -> list[list[str]]:
        """Split the keys into at most `jobs` lists, none empty, of about equal length."""
        groups: dict[str, list[str]] = {}
        for key in self.keys:
            groups.setdefault(self.tables["utt2spk"][key] if by_speaker else key, []).append(key)
        ordered = list(groups.values())
        jobs = min(jobs, len(ordered))
        edges = [len(ordered) * job // jobs for job in range(jobs + 1)]
        return [[key for group in ordered[a:b] for key in group] for a, b in itertools.pairwise(edges)]

    def subset(self, keys: Sequence[str]) -> dict[str, TextTable]:
        """The tables, with spk2utt, cut down to what `keys` need."""
        utterances: dict[str, list[str]] = {}
        for key in keys:
            utterances.setdefault(self.tables["utt2spk"][key], []).append(key)
        wanted = {"cmvn.scp": sorted(utterances, key=to_bytes)}
        if segments := self.tables.get("segments"):
            wanted["wav.scp"] = [split_key(segments[key])[0] for key in keys]
        tables = {
            name: {key: table[key] for key in wanted.get(name, keys) if key in table}
            for name, table in self.tables.items()
        }
        return tables | {"spk2utt": {speaker: " ".join(utterances[speaker]) for speaker in wanted["cmvn.scp"]}}


def _needs_features(folder: Path, setup: ModelSetup) -> bool:
    """Whether to start from audio: there are no features, others are asked for, or i-vectors are still to make."""
    if setup.description.sample_rate or not (folder / "wav.scp").exists():
        return False
    if setup.features.given or not (folder / "feats.scp").exists():
        return True
    if setup.ivectors or not setup.description.ivector_dim or not setup.model_folder.is_online:
        return False
    log.info("With no --ivectors, both features and i-vectors are made from %s", folder / "wav.scp")
    return True


def _read_references(path: Path, keys: Container[str]) -> TextTable:
    """Read the reference transcripts.

    Typed transcripts have no-break and ideographic spaces, which Kaldi allows in no word.
    """
    references = {}
    for key, text in read_map(path, allow_empty=True).items():
        key, *words = [key, *text.split()] if key in keys else f"{key} {text}".split() or [key]
        references[key] = " ".join(words)
    return references


def read_scp(path: Path) -> TextTable:
    """An scp file's entries.

    Relative paths start from the current folder, as in Kaldi. If they lead nowhere from there, they
    start from the recipe's folder, which is one of those above the file.
    """
    entries = read_map(path)
    relative = {key: name for key, value in entries.items() if (name := file_of(value)) and name[0] != "/"}
    if not relative:
        return entries
    sample = relative[min(relative)]
    root = next((folder for folder in path.absolute().parents if (folder / sample).is_file()), None)
    if Path(sample).exists() or root is None:
        return entries
    log.info("The paths in %s start from %s", path, root)
    return {key: f"{root}/{value}" if key in relative else value for key, value in entries.items()}
