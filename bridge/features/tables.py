"""What `features` does: a table of recordings to tables of features and online i-vectors."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from bridge.audio.resampler import Resampler
from bridge.audio.waves import Wave, read_waves
from bridge.errors import InputError, error_context
from bridge.features.front_end import FeatureOverrides, FrontEnd, extractor_files, find_front_end, load_extractor
from bridge.features.ivector import SpeakerIvectors
from bridge.kaldi.specifiers import is_rspecifier, parse_rspecifier
from bridge.kaldi.text import read_map, split_words
from bridge.kaldi.writers import open_writer
from bridge.model.description import Description
from bridge.model.folder import ModelFolder
from bridge.overwrites import OutputGuard, require_table

log = logging.getLogger(__name__)


def write_features(
    folder: ModelFolder,
    description: Description | None,
    overrides: FeatureOverrides,
    waves: str,
    segments: str,
    spk2utt: str,
    outputs: list[str],
) -> None:
    """`outputs` are the wspecifiers of the features and, optionally, the i-vectors."""
    require_table(waves)
    front_end = find_front_end(folder, overrides, description)
    extractor = load_extractor(folder, overrides, front_end) if len(outputs) > 1 else None
    extractor_parts = extractor_files(extractor.options) if extractor else []
    OutputGuard(*outputs).protect(waves, segments, spk2utt, *folder.parts, *front_end.files, *extractor_parts)
    speaker_of = _read_speakers(spk2utt) if spk2utt else {}
    remaining, done = Counter(speaker_of.values()), 0
    speakers: dict[str, SpeakerIvectors] = {}
    with ExitStack() as stack:
        writers = [stack.enter_context(open_writer(output)) for output in outputs]
        for key, wave in read_recordings(waves, segments, front_end):
            with error_context(f"{waves}: key {key}"):
                features = front_end.compute(Resampler(wave.rate, front_end.spectrum.rate).whole(wave.samples[:, 0]))
                if spk2utt and key not in speaker_of:
                    raise InputError(f"{spk2utt} gives it no speaker")
            if not len(features):
                log.warning("Skipping utterance %s, which is shorter than a frame", key)
                continue
            writers[0](key, features)
            if extractor:
                name = speaker_of.get(key, key)
                speaker = speakers.pop(name, None) or SpeakerIvectors(extractor)
                writers[1](key, speaker.online(speaker.posteriors(features)))
                remaining[name] -= 1
                if remaining[name] > 0:
                    speakers[name] = speaker
            done += 1
        if not done:
            raise InputError(f"{waves}: expected at least one recording that is a frame long")
    log.info("Done %d utterances", done)


def read_recordings(waves: str, segments: str, front_end: FrontEnd | None) -> Iterator[tuple[str, Wave]]:
    """A table's recordings, with the channel and the least length that a features config asks for."""
    for key, wave in read_waves(waves, segments, front_end.channel if front_end else None):
        if front_end and (seconds := len(wave.samples) / wave.rate) < front_end.least_seconds:
            log.warning("Skipping utterance %s, whose %g s are under --min-duration", key, seconds)
        else:
            yield key, wave


def _read_speakers(spk2utt: str) -> dict[str, str]:
    table = read_map(parse_rspecifier(spk2utt).rxfilename if is_rspecifier(spk2utt) else Path(spk2utt))
    return {key: speaker for speaker, keys in table.items() for key in split_words(keys)}
