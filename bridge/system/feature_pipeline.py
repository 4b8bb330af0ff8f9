"""From a speaker's segments of audio to what the network takes."""

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError, error_context
from bridge.features.cmvn import OnlineCmvn, SpeakerCmvn
from bridge.features.context import Deltas, Lda
from bridge.features.front_end import find_front_end, load_extractor
from bridge.features.ivector import SpeakerIvectors
from bridge.features.options import CmvnOptions, DeltaOptions, SpliceOptions
from bridge.features.pauses import PauseFinder
from bridge.features.spectrum import KaldiSpectrum
from bridge.kaldi.cmvn import read_cmvn_stats
from bridge.kaldi.options import parse_arguments
from bridge.system.setup import ModelSetup


class FeaturePipeline:
    """A model's front end, CMVN, deltas and i-vector extractor, checked against the network."""

    def __init__(self, setup: ModelSetup) -> None:
        folder, description = setup.model_folder, setup.description
        self.front_end = None if description.sample_rate else find_front_end(folder, setup.features, description)
        self.rate = self.front_end.spectrum.rate if self.front_end else description.sample_rate
        self.shift = self.front_end.spectrum.shift if self.front_end else 1
        """The samples for each row of the input."""
        self.channel = self.front_end.channel if self.front_end else None
        self.extractor = None
        online_words, stats = setup.online_cmvn or ([], None)
        with error_context(f"the CMVN or delta options of {folder.path}"):
            self._online_options = parse_arguments(CmvnOptions, online_words)[0]
            self._cmvn = None if setup.cmvn is None else parse_arguments(CmvnOptions, setup.cmvn)[0]
            deltas = None if setup.deltas is None else Deltas(parse_arguments(DeltaOptions, setup.deltas)[0])
            splice = parse_arguments(SpliceOptions, setup.options("splice_opts") if setup.lda else [])[0]
        self.context = Lda(splice, setup.lda, self.front_end.dim) if setup.lda and self.front_end else deltas
        """The last step before the model, if that joins each frame with its neighbours."""
        self._global_stats = read_cmvn_stats(stats) if stats and self.front_end else None
        if not self.front_end:
            return
        dim, origin = self.front_end.dim, " with ".join(map(str, self.front_end.files)) or "its front end"
        if self._global_stats is not None and (columns := self._global_stats.shape[1] - 1) != dim:
            raise InputError(f"{stats} is for features of {columns} columns, but {origin} gives {dim}")
        if stats and self._global_stats is not None:
            self.front_end.check_statistics(self._global_stats, stats)
        if setup.transform and self.front_end.spectrum.starts_with_energy:
            from bridge.importer.nnet1.network import first_column_scale  # it brings onnx, and few configs get here

            if scale := first_column_scale(setup.transform):
                self.front_end.check_first_column(None, 1 / abs(scale), setup.transform)
        dim = self.finish(np.zeros((1, dim), np.float32), self.normalisers()).shape[1]
        if description.input_dim not in (0, dim):
            raise InputError(f"{origin} gives {dim} columns, but {folder.network} takes {description.input_dim}")
        if (expected := description.ivector_dim) and not setup.ivectors:
            self.extractor = load_extractor(folder, setup.features, self.front_end)
            if self.extractor.dim != expected:
                raise InputError(
                    f"{self.extractor.options.ivector_extractor} gives i-vectors of {self.extractor.dim} dimensions, "
                    f"but {folder.network} takes {expected}"
                )

    def compute(self, samples: Array) -> Array:
        """[T, D], before CMVN; or [samples, 1] for a model that takes a waveform."""
        return self.front_end.compute(samples) if self.front_end else samples[:, None]

    def local_spectrum(self) -> KaldiSpectrum:
        """The front end, for features that are made a few frames at a time. One that cannot be is refused."""
        front_end = self.front_end
        if front_end and front_end.pitch:
            raise InputError("its pitch features come from Kaldi's program, a whole segment at a time")
        if not (front_end and isinstance(front_end.spectrum, KaldiSpectrum) and front_end.spectrum.is_local):
            raise InputError("its features are made from a whole utterance")
        return front_end.spectrum

    def online_cmvn(self) -> OnlineCmvn | None:
        """CMVN by a sliding window, for a new speaker, if the model has it."""
        return None if self._global_stats is None else OnlineCmvn(self._online_options, self._global_stats)

    def speaker_cmvn(self) -> SpeakerCmvn | None:
        """CMVN by all that is known of a new speaker, if the model has it."""
        return SpeakerCmvn(self._cmvn, self.front_end.dim) if self._cmvn and self.front_end else None

    def normalisers(self) -> list[SpeakerCmvn]:
        """A new speaker's online CMVN and speaker CMVN, as far as the model has them, in the order that they apply."""
        return [step for step in (self.online_cmvn(), self.speaker_cmvn()) if step]

    def ivectors(self) -> SpeakerIvectors | None:
        """The statistics of a new speaker, if the network takes i-vectors."""
        return SpeakerIvectors(self.extractor) if self.extractor else None

    def pause_finder(self) -> PauseFinder | None:
        """A finder of a new speaker's pauses, if there are statistics that they would spoil."""
        return PauseFinder(self.rate, self.shift) if self.normalisers() else None

    def finish(self, features: Array, normalisers: list[SpeakerCmvn], counts: Array | None = None) -> Array:
        """The network's input for a speaker's next `features`, of which `counts` marks the speech."""
        for normaliser in normalisers:
            features = normaliser.apply(features, counts)
        return self.context.apply(features) if self.context else features
