"""Speech recognition for Python programs."""

import weakref
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bridge.asr.discovery import DecodeOverrides
from bridge.asr.files import transcribe_file
from bridge.asr.result import Transcript
from bridge.asr.transcriber import Recording, Transcriber
from bridge.engine.engine import EngineResources
from bridge.errors import InputError
from bridge.features.front_end import FeatureOverrides
from bridge.model.device import Precision

FileName = str | PathLike[str]

_BLOCK_SAMPLES = 1 << 16
_MOST_CHANNELS = 32


class Recognizer:
    """A model in this process that turns audio into words, as `kaldi-bridge transcribe` does.

    Any number of threads may use one at once. The arguments are that command's options.
    """

    def __init__(
        self,
        model: FileName,
        graph: FileName | None = None,
        *,
        beam: float | None = None,
        lattice_beam: float | None = None,
        max_active: int | None = None,
        mfcc_config: FileName | None = None,
        fbank_config: FileName | None = None,
        ivector_extractor: FileName | None = None,
        device: str = "auto",
        threads: int = 0,
        precision: Precision = "float32",
    ) -> None:
        beams = {"beam": beam, "lattice_beam": lattice_beam, "max_active": max_active}
        overrides = DecodeOverrides(
            _path(graph),
            beams={name: value for name, value in beams.items() if value is not None},
            features=FeatureOverrides(_path(mfcc_config), _path(fbank_config), _path(ivector_extractor)),
        )
        with ExitStack() as stack:
            resources = EngineResources(device, threads, precision=precision)
            self._transcriber = Transcriber(Path(model), overrides, resources, stack)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def transcribe(self, audio: FileName | ArrayLike, sample_rate: int | None = None) -> Transcript:
        """The words of a file, or of an array at `sample_rate`. Channels are mixed.

        An array is [samples] or [samples, channels], of int16, or of floats between -1 and 1.
        """
        if not self._close.alive:
            raise InputError("the recognizer is closed")
        if isinstance(audio, str | PathLike):
            return transcribe_file(self._transcriber, Path(audio), split_channels=False)[0]
        if not sample_rate:
            raise InputError("expected the sample_rate of an array")
        samples = np.asarray(audio)
        if samples.dtype != np.int16 and samples.dtype.kind != "f":
            raise InputError(f"expected samples as int16 or floats, found {samples.dtype}")
        samples = samples[:, None] if samples.ndim == 1 else samples
        if samples.ndim != 2 or not 0 < samples.shape[1] <= _MOST_CHANNELS:
            raise InputError(f"expected an array of [samples] or [samples, channels], found {list(samples.shape)}")
        recording, scale = Recording(self._transcriber, sample_rate), 32768 if samples.dtype == np.int16 else 1
        for start in range(0, len(samples), _BLOCK_SAMPLES):
            recording.push((samples[start : start + _BLOCK_SAMPLES].astype(np.float32) / scale).mean(axis=1))
        return recording.finish()

    def close(self) -> None:
        """Release the model."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _path(name: FileName | None) -> Path | None:
    return None if name is None else Path(name)
