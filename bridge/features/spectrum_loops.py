"""The compiled loops on each side of a spectrum's Fourier transform."""

from typing import NamedTuple

from numpy import float32

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel

NOISE_STARTS = 1 << 18
"""Each frame's dither is a stretch of one fixed noise, from one of this many places."""
# It puts nearby frames' stretches far apart.
_NOISE_STRIDE = 162_013


class Framing(NamedTuple):
    """How samples become frames that are ready for the transform."""

    shift: int
    scale: float32
    removes_offset: bool
    preemphasis: float32
    window: Array


@kernel
def cut_frames(
    samples: Array, framing: Framing, noise: Array | None, first: int, signals: Array, windowed: Array
) -> None:
    """Fill `signals` with frames, from the one numbered `first` on, and `windowed` with them shaped and padded."""
    length = len(framing.window)
    for frame in range(len(signals)):
        source, signal, shaped = samples[frame * framing.shift :], signals[frame], windowed[frame]
        for index in range(length):
            signal[index] = source[index] * framing.scale
        if noise is not None:
            dither = noise[(first + frame) * _NOISE_STRIDE % NOISE_STARTS :]
            for index in range(length):
                signal[index] += dither[index]
        if framing.removes_offset:
            mean = float32(_total(signal) / length)
            for index in range(length):
                signal[index] -= mean
        shaped[0] = (signal[0] - framing.preemphasis * signal[0]) * framing.window[0]
        later, weights, rest = signal[1:], framing.window[1:], shaped[1:]
        for index in range(length - 1):
            rest[index] = (later[index] - framing.preemphasis * signal[index]) * weights[index]
        shaped[length:] = 0


@inline
def _total(values: Array) -> float:
    """The sum. Four running totals need not wait for each other."""
    a = b = c = d = 0.0
    whole = len(values) // 4
    for index in range(whole):
        a, b = a + values[4 * index], b + values[4 * index + 1]
        c, d = c + values[4 * index + 2], d + values[4 * index + 3]
    for value in values[4 * whole :]:
        a += value
    return (a + b) + (c + d)


@kernel
def power_spectra(bins: Array, leak: Array, powers: Array) -> None:
    """Fill `powers` from the complex `bins`, each mixed with its mirror image by its `leak`."""
    for frame in range(len(bins)):
        row, mirrored, power = bins[frame], bins[frame, ::-1], powers[frame]
        for index in range(len(power)):
            mixed = row[index] + leak[index] * (row[index] - mirrored[index].conjugate())
            power[index] = mixed.real * mixed.real + mixed.imag * mixed.imag
