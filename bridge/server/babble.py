"""A made-up voice, on which a server tries a model before any caller has spoken.

Noise would not do: a model hears silence in it, and silence costs the search a fraction of what speech does.
"""

import numpy as np

from bridge.arrays import Array

_SOUND_SECONDS = 0.09
# The ranges of a voice's first four resonances, in Hz.
_FORMANTS = ((280, 750), (900, 2200), (2300, 3000), (3300, 3900))


def babble(seconds: float, rate: int) -> Array:
    """Float32 samples of random vowels and hisses, each of which fades into the next."""
    rng, hop = np.random.RandomState(0), round(_SOUND_SECONDS * rate)
    count, hertz = round(seconds / _SOUND_SECONDS), np.fft.rfftfreq(2 * hop, 1 / rate)
    pitch = 140 + 30 * np.sin(np.arange((count + 1) * hop) * 5 / rate)
    pulses = np.diff(np.floor(np.cumsum(pitch) / rate), prepend=0)
    voice = np.zeros(len(pulses))
    for index in range(count):
        span, is_vowel = slice(index * hop, (index + 2) * hop), index % 2 or rng.rand() < 0.5
        peaks = [rng.uniform(*limits) for limits in _FORMANTS] if is_vowel else [rng.uniform(2000, 6000)]
        shape = sum(1 / (1 + ((hertz - peak) / (80 if is_vowel else 900)) ** 2) / peak for peak in peaks)
        sound = np.fft.irfft(np.fft.rfft(pulses[span] if is_vowel else rng.standard_normal(2 * hop)) * shape)
        voice[span] += sound / sound.std() * np.hanning(2 * hop) * (0.06 if index % 2 else 0.012)
    return (voice + rng.normal(0, 3e-4, len(voice))).astype(np.float32)
