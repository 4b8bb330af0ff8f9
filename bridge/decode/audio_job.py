"""A decode's job that starts from audio: each utterance goes through a stream, and its results to the job's files."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bridge.audio.samples import as_blocks, as_int16
from bridge.audio.waves import Wave
from bridge.errors import InputError, NoPathError, error_context
from bridge.features.tables import read_recordings
from bridge.kaldi.encoding import encode_integers
from bridge.kaldi.text import read_map, to_bytes
from bridge.kaldi.writers import open_writer
from bridge.lattice.lattice import concatenate
from bridge.lattice.writer import encode_lattice
from bridge.recognition.listening import Pending
from bridge.recognition.result import LatticeResult
from bridge.recognition.stream import POLICIES, Stream
from bridge.system.system import System
from bridge.transcripts.formats import ctm_lines
from bridge.transcripts.request import Request

log = logging.getLogger(__name__)

Utterances = Iterator[tuple[str, list[Pending]]]
"""Each key, with the results of its segments."""


def run_job(system: System, like: str, tables: Path, stored_scale: float) -> None:
    """Decode the recordings that the folder `tables` lists, as the recogniser `like` does.

    Lattices go to stdout, with their acoustic costs multiplied by `stored_scale`.
    """
    segments = str(tables / "segments") if (tables / "segments").exists() else ""
    is_kaldis, done = like == "decode", 0
    waves = read_recordings(f"scp:{tables}/wav.scp", segments, system.features.front_end)
    utterances = _by_speaker(system, waves, read_map(tables / "utt2spk")) if is_kaldis else _alone(system, waves, like)
    with ExitStack() as stack:
        write_lattice = stack.enter_context(open_writer("ark:-"))
        write_ids, write_greedy = (
            stack.enter_context(open_writer(f"ark,t:{tables}/{n}.int")) for n in ("words", "greedy")
        )
        ctm = stack.enter_context((tables / "ctm").open("wb"))
        for key, pending in _one_behind(utterances):
            try:
                with error_context(f"utterance {key}"):
                    results = [result() for result in pending]
            except NoPathError as error:
                log.warning("Failed to decode %s", error)
                continue
            found = [result for result in results if isinstance(result, LatticeResult)]
            if is_kaldis and not found:
                log.warning("Skipping utterance %s, which is shorter than a frame", key)
                continue
            ids = [word for result in found for word in (result.best_ids if is_kaldis else result.word_ids)]
            write_ids.encoded(key, encode_integers(np.array(ids, np.int32), binary=False))
            greedy = [unit for result in results for unit in result.greedy_path]
            write_greedy.encoded(key, encode_integers(np.array(greedy, np.int32), binary=False))
            if not is_kaldis:
                words = (word for result in results for word in result.words)
                ctm.writelines(to_bytes(f"{line}\n") for line in ctm_lines(key, 1, words))
            lattice = concatenate([result.unscaled_lattice() for result in found])
            lattice.arcs["acoustic"] *= stored_scale
            write_lattice.encoded(key, encode_lattice(lattice, compact=True, binary=True))
            done += 1
        if not done:
            raise InputError("expected at least one utterance that can be decoded")
    log.info("Done %d utterances", done)


def _by_speaker(system: System, waves: Iterable[tuple[str, Wave]], speakers: dict[str, str]) -> Utterances:
    """Recognise as Kaldi's recipes do: a speaker's utterances are not cut, and share one stream's adaptation."""
    for _, utterances in itertools.groupby(waves, lambda utterance: speakers[utterance[0]]):
        keys: deque[str] = deque()
        with Stream(system, system.features.rate, Request(wants_words=False), POLICIES["decode"]) as stream:
            for key, wave in utterances:
                keys.append(key)
                with error_context(f"utterance {key}"):
                    steps = [*stream.push(wave.samples, wave.rate), *stream.end(flush=False)]
                yield from ((keys.popleft(), [step]) for step in steps if step)
            waiting = stream.listener.flush()
            while keys:
                with error_context(f"utterance {keys[0]}"):
                    step = next(waiting)
                yield keys.popleft(), [step]


def _alone(system: System, waves: Iterable[tuple[str, Wave]], like: str) -> Utterances:
    """Recognise each utterance as a recording of its own, as whoever runs `transcribe` on it would."""
    for key, wave in waves:
        with error_context(f"utterance {key}"), Stream(system, wave.rate, Request(), POLICIES[like]) as stream:
            blocks = as_blocks(as_int16(wave.samples) if like == "live" else wave.samples)
            steps = [*(step for block in blocks for step in stream.push(block, wave.rate)), *stream.end()]
        yield key, list(filter(None, steps))


def _one_behind(utterances: Utterances) -> Utterances:
    """Give each utterance only once the next has been started, so that the search never waits for features."""
    waiting = list(itertools.islice(utterances, 1))
    for utterance in utterances:
        yield waiting.pop()
        waiting.append(utterance)
    yield from waiting
