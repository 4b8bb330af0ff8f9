"""The features that models exported from icefall, WeNet and NeMo were trained on."""

from dataclasses import replace

import numpy as np
from numpy import float32
from numpy.lib.stride_tricks import sliding_window_view

from bridge.arrays import Array
from bridge.blas import product
from bridge.features.options import FbankOptions
from bridge.features.spectrum import KaldiSpectrum, Spectrum, triangles
from bridge.model.description import Toolkit

_USUAL_BINS = 80


def toolkit_spectrum(toolkit: Toolkit, dim: int) -> Spectrum:
    """A toolkit's log filterbanks of 16 kHz audio; `dim` of them, unless that is 0."""
    options = FbankOptions(num_mel_bins=dim or _USUAL_BINS, dither=0.0)
    if toolkit == "icefall":
        return KaldiSpectrum(replace(options, snip_edges=False, high_freq=-400.0), sample_scale=1.0)
    return KaldiSpectrum(options) if toolkit == "wenet" else NemoSpectrum(options.num_mel_bins)


class NemoSpectrum:
    """NeMo's log mel spectrogram, before its normalisation: centred frames of 25 ms, and Slaney's filters."""

    rate, shift = 16000, 160
    starts_with_energy: bool | None = None
    _LENGTH, _PADDED = 400, 512
    _PREEMPHASIS, _LOG_GUARD = 0.97, 2.0**-24

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self._window = np.pad(np.hanning(self._LENGTH), (self._PADDED - self._LENGTH) // 2)
        # Slaney's scale is linear up to mel 15, at 1 kHz, and then takes 27 mels to grow by a factor of 6.4.
        mels = np.linspace(0, 15 + 27 * np.log(self.rate / 2000) / np.log(6.4), dim + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
        self._filters = triangles(edges, np.fft.rfftfreq(self._PADDED, 1 / self.rate)) * 2 / (edges[2:] - edges[:-2])

    def compute(self, samples: Array) -> Array:
        """[frames, dim] float32, of samples between -1 and 1."""
        emphasised = np.pad(samples - self._PREEMPHASIS * np.append(0, samples)[:-1], self._PADDED // 2)
        frames = sliding_window_view(emphasised, self._PADDED)[:: self.shift][: len(samples) // self.shift]
        power = np.abs(np.fft.rfft(frames * self._window)) ** 2
        return np.asarray(np.log(product(power, self._filters) + self._LOG_GUARD), float32)
