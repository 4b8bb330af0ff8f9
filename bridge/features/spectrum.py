"""MFCCs and filterbanks, as Kaldi computes them, for many frames at a time."""

import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy import float32

from bridge.arrays import Array
from bridge.blas import product
from bridge.errors import InputError
from bridge.features.options import FbankOptions, MfccOptions, SpectrumOptions
from bridge.features.spectrum_loops import NOISE_STARTS, Framing, cut_frames, power_spectra

INT16_SCALE = 32768.0

_EPSILON = float(np.finfo(float32).eps)
_BLOCK_FRAMES = 128  # few enough to stay in the processor's cache
_LONGEST_WINDOW = 1 << 16


class Spectrum(Protocol):
    """Turns samples between -1 and 1 into frames."""

    rate: int
    shift: int
    """The samples from one frame to the next."""
    dim: int
    starts_with_energy: bool | None
    """For MFCCs, whether the first column is the log energy and not C0. None for other features."""

    def compute(self, samples: Array) -> Array:
        """[frames, dim] float32."""


class KaldiSpectrum:
    """Kaldi's MFCCs or filterbanks. The dither depends only on a frame's number, so a result can be repeated."""

    def __init__(self, options: FbankOptions | MfccOptions, sample_scale: float = INT16_SCALE) -> None:
        _validate(options)
        self._options = options
        self.rate = round(options.sample_frequency)
        self.shift, self.length = _samples(options, options.frame_shift), _samples(options, options.frame_length)
        self._padded = 1 << (self.length - 1).bit_length() if options.round_to_power_of_two else self.length
        preemphasis, window = float32(options.preemphasis_coefficient), _window(options, self.length).astype(float32)
        self._framing = Framing(self.shift, float32(sample_scale), options.remove_dc_offset, preemphasis, window)
        self._filters = _mel_filters(options, self._padded).astype(float32)
        self._leak = _mirror_leak(self._padded)
        self._cepstra = _cepstra(options).astype(float32) if isinstance(options, MfccOptions) else None
        self.dim = options.num_ceps if isinstance(options, MfccOptions) else options.num_mel_bins + options.use_energy
        is_plain_mfcc = isinstance(options, MfccOptions) and not (options.htk_compat or options.subtract_mean)
        self.starts_with_energy = options.use_energy if is_plain_mfcc else None
        self.has_dither = options.dither > 0
        self.is_local = not options.subtract_mean
        """Whether a frame depends on its own samples alone."""

    def compute(self, samples: Array, first_frame: int = 0) -> Array:
        """[frames, dim] float32, of samples between -1 and 1. They begin at that frame of their utterance."""
        samples, count = self._framed(np.ascontiguousarray(samples, float32))
        features = np.empty((count, self.dim), float32)
        for start in range(0, count, _BLOCK_FRAMES):
            block = features[start : start + _BLOCK_FRAMES]
            block[:] = self._block(samples[start * self.shift :], first_frame + start, len(block))
        if self._options.subtract_mean and len(features):
            features -= features.mean(axis=0, dtype=float).astype(float32)
        return features

    def whole_frames(self, samples: Array) -> Array:
        """How many frames lie wholly within each of those numbers of samples, when more samples are to come."""
        first_end = self.length if self._options.snip_edges else self.shift // 2 - self.length // 2 + self.length
        return np.asarray(np.maximum((samples - first_end) // self.shift + 1, 0))

    def _framed(self, samples: Array) -> tuple[Array, int]:
        """The samples from the first frame's on, mirrored at the edges unless those are snipped; and the frames."""
        length, shift = self.length, self.shift
        if self._options.snip_edges:
            return samples, max((len(samples) - length) // shift + 1, 0)
        if not (count := (len(samples) + shift // 2) // shift):
            return samples, 0
        return np.pad(samples, length, mode="symmetric")[length + shift // 2 - length // 2 :], count

    def _block(self, samples: Array, first: int, count: int) -> Array:
        options = self._options
        signal, windowed = np.empty((count, self.length), float32), np.empty((count, self._padded), float32)
        cut_frames(samples, self._framing, self._noise if options.dither else None, first, signal, windowed)
        # With this norm numpy stays in float32, and is twice as fast. Its scale is undone after the filters.
        bins = np.fft.rfft(windowed, norm="forward")
        power_spectra(bins, self._leak, power := np.empty(bins.shape, float32))
        if isinstance(options, FbankOptions) and not options.use_power:
            features = product(np.sqrt(power), self._filters) * float32(self._padded)
        else:
            features = product(power, self._filters) * float32(self._padded**2)
        if not isinstance(options, FbankOptions) or options.use_log_fbank:
            features = np.log(np.maximum(features, _EPSILON))
        if self._cepstra is not None:
            features = product(features, self._cepstra)
        if options.use_energy:
            energy = np.square(signal if options.raw_energy else windowed).sum(axis=1, keepdims=True)
            others = features if self._cepstra is None else features[:, 1:]
            features = np.hstack([np.log(np.maximum(energy, max(_EPSILON, options.energy_floor))), others])
        has_energy_first = options.use_energy or self._cepstra is not None
        return np.roll(features, -1, axis=1) if options.htk_compat and has_energy_first else np.asarray(features)

    @functools.cached_property
    def _noise(self) -> Array:
        # RandomState's numbers stay the same in every release of numpy.
        noise = np.random.RandomState(0).standard_normal(NOISE_STARTS + self.length) * self._options.dither
        return noise.astype(float32)


def triangles(edges: Array, positions: Array) -> Array:
    """[positions, filters]: filter i rises from `edges[i]` to 1 at the next edge, and falls to the one after."""
    left, middle, right, at = edges[:-2], edges[1:-1], edges[2:], positions[:, None]
    return np.asarray(np.maximum(np.minimum((at - left) / (middle - left), (right - at) / (right - middle)), 0))


def _samples(options: SpectrumOptions, milliseconds: float) -> int:
    return int(float(float32(options.sample_frequency)) * 0.001 * float(float32(milliseconds)))


def _band(options: SpectrumOptions) -> tuple[float, float]:
    return options.low_freq, options.high_freq + (options.sample_frequency / 2 if options.high_freq <= 0 else 0)


def _validate(options: FbankOptions | MfccOptions) -> None:
    (low, high), rate = _band(options), options.sample_frequency
    cepstra = options.num_ceps if isinstance(options, MfccOptions) else 1
    for is_valid, expected in (
        (100 <= rate <= 1e6, "--sample-frequency from 100 to 1000000"),
        (2 <= options.frame_length * rate / 1000 <= _LONGEST_WINDOW, f"frames of 2 to {_LONGEST_WINDOW} samples"),
        (1 <= options.frame_shift * rate / 1000 <= _LONGEST_WINDOW, f"a shift of 1 to {_LONGEST_WINDOW} samples"),
        (0 <= options.dither < INT16_SCALE, "--dither from 0 to 32767"),
        (0 <= options.preemphasis_coefficient <= 1, "--preemphasis-coefficient from 0 to 1"),
        (all(abs(value) < 1e9 for value in vars(options).values() if isinstance(value, float)), "numbers below 1e9"),
        (3 <= options.num_mel_bins <= 1000, "--num-mel-bins from 3 to 1000"),
        (1 <= cepstra <= options.num_mel_bins, "--num-ceps from 1 to --num-mel-bins"),
        (0 <= low < high <= rate / 2, "--low-freq below --high-freq, both within half of --sample-frequency"),
    ):
        if not is_valid:
            raise InputError(f"expected {expected}")


def _window(options: SpectrumOptions, length: int) -> Array:
    angle, constant = np.linspace(0, 2 * np.pi, length), options.blackman_coeff
    windows: dict[str, Callable[[], Array]] = {
        "hamming": lambda: np.hamming(length),
        "hanning": lambda: np.hanning(length),
        "povey": lambda: np.abs(np.hanning(length)) ** 0.85,
        "rectangular": lambda: np.ones(length),
        "sine": lambda: np.sin(angle / 2),
        "blackman": lambda: constant - np.cos(angle) / 2 + (0.5 - constant) * np.cos(2 * angle),
    }
    if options.window_type not in windows:
        raise InputError(f"--window-type is {options.window_type!r}: expected one of {', '.join(windows)}")
    return windows[options.window_type]()


def _mirror_leak(size: int) -> Array:
    """How much Kaldi's real FFT mixes each bin with its mirror image, at half the rate less its frequency.

    Its phases come from repeated float32 products, which drift. That shows in a band 100 dB below its mirror.
    """
    angle = float(float32(-2 * np.pi / size))
    cosine, sine, real, imaginary = float32(np.cos(angle)), float32(np.sin(angle)), float32(1), float32(0)
    errors = np.zeros(size // 2 + 1, complex)
    for step in range(1, size // 4 + 1):
        real, imaginary = real * cosine - imaginary * sine, real * sine + imaginary * cosine
        errors[step] = (complex(real, imaginary) * np.exp(2j * np.pi * step / size) - 1) / 2
        errors[-1 - step] = errors[step].conjugate()
    return errors.astype(np.complex64)


def _mel_filters(options: SpectrumOptions, padded: int) -> Array:
    """[FFT bins, filters]. They are triangles on the mel scale, whose constant factor has no effect."""
    (low, high), warp = _band(options), options.vtln_warp
    edges = np.linspace(np.log1p(low / 700), np.log1p(high / 700), options.num_mel_bins + 2)
    if warp != 1:
        upper = options.vtln_high + (options.sample_frequency / 2 if options.vtln_high < 0 else 0)
        bends = np.array([options.vtln_low * max(warp, 1), upper * min(warp, 1)])
        if not low < bends[0] < bends[1] < high:
            raise InputError("expected --vtln-low and --vtln-high between --low-freq and --high-freq")
        edges = np.log1p(np.interp(700 * np.expm1(edges), [low, *bends, high], [low, *bends / warp, high]) / 700)
    filters = triangles(edges, np.log1p(np.fft.rfftfreq(padded, 1 / options.sample_frequency) / 700))
    if not filters.any(axis=0).all():
        raise InputError("a mel filter lies between two frequencies of the FFT: expected a lower --num-mel-bins")
    return filters


def _cepstra(options: MfccOptions) -> Array:
    """[filters, cepstra]: the orthonormal cosine transform, and the lifter."""
    bins, order, lifter = options.num_mel_bins, np.arange(options.num_ceps), options.cepstral_lifter
    matrix = np.sqrt(2 / bins) * np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, order))
    if not options.htk_compat:
        matrix[:, 0] /= np.sqrt(2)
    return np.asarray(matrix * (1 + lifter / 2 * np.sin(np.pi * order / lifter)) if lifter else matrix)
