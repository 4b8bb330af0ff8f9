"""From a table of recordings to each utterance's features, and to when Kaldi's online decoder would have them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.audio.resampler import Resampler
from bridge.audio.waves import Wave, read_waves
from bridge.dropin.online2.options import Online2Options
from bridge.errors import InputError, error_context
from bridge.features.cmvn import OnlineCmvn
from bridge.features.ivector import ChunkedIvectors, IvectorExtractor
from bridge.features.options import SPECTRA, CmvnOptions, IvectorOptions
from bridge.features.spectrum import KaldiSpectrum
from bridge.kaldi.cmvn import read_cmvn_stats
from bridge.kaldi.options import read_config
from bridge.kaldi.specifiers import parse_rspecifier
from bridge.kaldi.text import read_map, split_words

log = logging.getLogger(__name__)


class Arrivals(NamedTuple):
    """An utterance's frames, and how many of them there are after each chunk of its audio."""

    key: str
    features: Array
    ready: Array
    ivectors: ChunkedIvectors | None
    """Its speaker's, begun on this utterance."""
    ivector_ends: Array
    """After each chunk, how many frames the i-vector knows."""
    cmvn: OnlineCmvn | None
    """Its speaker's, which is still to be applied."""


class OnlineFrontEnd:
    """The features, CMVN and i-vector extractor that the options name."""

    def __init__(self, args: Online2Options) -> None:
        kind, config = SPECTRA[args.feature_type], getattr(args, f"{args.feature_type}_config")
        self._args, self.spectrum = args, KaldiSpectrum(read_config(kind, Path(config)) if config else kind())
        name = args.ivector_extraction_config
        self._extractor = IvectorExtractor(read_config(IvectorOptions, Path(name))) if name else None
        if self._extractor and (dim := self._extractor.input_dim) != self.spectrum.dim:
            raise InputError(f"{name} is for features of {dim} columns, but these have {self.spectrum.dim}")
        self._cmvn = None
        if args.cmvn_config:
            if not args.global_cmvn_stats:
                raise InputError("--cmvn-config needs --global-cmvn-stats")
            self._cmvn = read_config(CmvnOptions, Path(args.cmvn_config)), read_cmvn_stats(Path(args.global_cmvn_stats))
            if (dim := self._cmvn[1].shape[1] - 1) != self.spectrum.dim:
                raise InputError(f"{args.global_cmvn_stats} is for {dim} columns, but these have {self.spectrum.dim}")

    def read(self, spk2utt: str, waves: str) -> Iterator[Arrivals]:
        """The utterances of each speaker in turn. Each must have been ended before the next is asked for."""
        speakers = [split_words(keys) for keys in read_map(parse_rspecifier(spk2utt).rxfilename).values()]
        recordings = _Recordings(waves, {key for keys in speakers for key in keys})
        for keys in speakers:
            ivectors = ChunkedIvectors(self._extractor) if self._extractor else None
            cmvn = OnlineCmvn(*self._cmvn) if self._cmvn else None
            for key in keys:
                if not (wave := recordings.take(key)):
                    log.warning("Did not find audio for utterance %s", key)
                    continue
                with error_context(f"{waves}: key {key}"):
                    samples = Resampler(wave.rate, self.spectrum.rate).whole(wave.samples[:, 0])
                if not len(features := self.spectrum.compute(samples)):
                    log.warning("Skipping utterance %s, which is shorter than a frame", key)
                    continue
                if ivectors:
                    ivectors.begin(features)
                ready = self._ready(wave, len(features))
                yield Arrivals(key, features, ready, ivectors, self._ivector_ends(ready), cmvn)

    def _ready(self, wave: Wave, frames: int) -> Array:
        seconds, count = np.float32(self._args.chunk_length), len(wave.samples)
        size = max(int(wave.rate * seconds), 1) if seconds > 0 and self._args.online else count
        return np.append(
            self.spectrum.whole_frames(np.arange(size, count, size) * self.spectrum.rate // wave.rate), frames
        )

    def _ivector_ends(self, ready: Array) -> Array:
        """A frame counts once the frames that are spliced to it have come."""
        if not (extractor := self._extractor):
            return ready
        ends, period = (
            np.append(ready[:-1] - extractor.splice.right_context, ready[-1]),
            extractor.options.ivector_period,
        )
        is_newest = extractor.options.use_most_recent_ivector or not self._args.online
        return np.asarray(np.maximum(ends if is_newest else (ends - 1) // period * period + 1, 0))


class _Recordings:
    """A table of recordings, by key. Those that are passed on the way to one are kept only if they are `wanted`."""

    def __init__(self, rspecifier: str, wanted: set[str]) -> None:
        self._waves, self._wanted = read_waves(rspecifier, "", 0), wanted
        self._passed: dict[str, Wave] = {}

    def take(self, key: str) -> Wave | None:
        while key not in self._passed and (entry := next(self._waves, None)):
            if entry[0] in self._wanted:
                self._passed[entry[0]] = entry[1]
        return self._passed.pop(key, None)
