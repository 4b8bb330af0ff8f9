"""Audio as Python programs give it."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from bridge.errors import InputError
from bridge.kaldi.objects import Array

Packet = bytes | bytearray | memoryview | ArrayLike

MOST_CHANNELS = 32
# Float samples may overshoot 1. Far above that they are on another scale, and would give the wrong features.
_LOUDEST = 16.0
_MOST_PACKET_BYTES = 1 << 16


def check_range(samples: Array) -> None:
    """Refuse float samples that are not numbers, or are on another scale."""
    if not (peak := np.abs(samples).max(initial=0)) < _LOUDEST:
        raise InputError(f"expected samples between -1 and 1, found {peak:g}")


def as_channels(audio: ArrayLike) -> Array:
    """[samples, channels], of int16 or floats."""
    samples = np.asarray(audio)
    if samples.dtype != np.int16 and samples.dtype.kind != "f":
        raise InputError(f"expected samples as int16 or floats, found {samples.dtype}")
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 0 < samples.shape[1] <= MOST_CHANNELS:
        raise InputError(f"expected an array of [samples] or [samples, channels], found {list(samples.shape)}")
    return samples


def mixed(channels: Array) -> Array:
    """What `as_channels` gave, as one channel of float32 between -1 and 1."""
    return np.asarray((channels.astype(np.float32) / (32768 if channels.dtype == np.int16 else 1)).mean(axis=1))


def as_int16(samples: Array) -> Array:
    """Floats between -1 and 1 as 16-bit little-endian samples. Any beyond that are clipped."""
    return np.asarray(np.clip(np.rint(samples * 32768), -32768, 32767), "<i2")


def as_pcm(packets: Iterable[Packet]) -> Iterator[bytes]:
    """Bytes as they are, and arrays as 16-bit little-endian mono samples; in packets of a modest size."""
    if isinstance(packets, bytes | bytearray | memoryview | np.ndarray):
        packets = [packets]
    for packet in packets:
        if not isinstance(packet, bytes | bytearray | memoryview):
            check_range(samples := mixed(as_channels(packet)))
            packet = as_int16(samples).tobytes()
        data = bytes(packet)
        yield from (data[start : start + _MOST_PACKET_BYTES] for start in range(0, len(data), _MOST_PACKET_BYTES))
