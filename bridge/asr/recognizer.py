"""Speech recognition for Python programs."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from bridge.asr.discovery import DecodeOverrides
from bridge.asr.live import LiveSystem, live_results
from bridge.asr.recording import transcribe_blocks, transcribe_file
from bridge.asr.transcriber import Transcriber
from bridge.audio.packets import Packet, as_pcm
from bridge.audio.samples import as_channels, as_float, check_rate
from bridge.engine.engine import EngineResources
from bridge.errors import InputError, error_context
from bridge.features.front_end import FeatureOverrides
from bridge.forks import PerProcess
from bridge.forward.transcript import FileRequest, Transcript
from bridge.model.device import Precision

FileName = str | PathLike[str]

_BLOCK_SAMPLES = 1 << 16


class _Loaded:
    def __init__(self, model: Path, overrides: DecodeOverrides, resources: EngineResources, stack: ExitStack) -> None:
        self.transcriber = Transcriber.open(model, overrides, resources, stack)

    @functools.cached_property
    def live(self) -> LiveSystem:
        return LiveSystem(self.transcriber)


class Recognizer:
    """A model in this process that turns audio into words, as `kaldi-bridge transcribe` does.

    Any number of threads may use one at once, and so may a forked child. The arguments are that command's options.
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
        trust_tokens: bool = False,
        device: str = "auto",
        threads: int = 0,
        precision: Precision = "float32",
    ) -> None:
        beams = {"beam": beam, "lattice_beam": lattice_beam, "max_active": max_active}
        overrides = DecodeOverrides(
            _path(graph),
            beams={name: value for name, value in beams.items() if value is not None},
            features=FeatureOverrides(_path(mfcc_config), _path(fbank_config), _path(ivector_extractor)),
            trust_tokens=trust_tokens,
        )
        resources = EngineResources(device, threads, precision=precision)
        load = functools.partial(_Loaded, Path(model).absolute(), overrides, resources)
        self._loaded = PerProcess(load, "the recognizer")
        weakref.finalize(self, self._loaded.close)

    def transcribe(
        self, audio: FileName | ArrayLike, sample_rate: int | None = None, *, phrases: Iterable[str] | None = None
    ) -> Transcript:
        """The words of a file, or of an array at `sample_rate`. Channels are mixed.

        An array is [samples] or [samples, channels], of int16, or of floats between -1 and 1. With `phrases`, any
        other speech comes out as the unknown word.
        """
        transcriber = self._loaded.get().transcriber.with_phrases(phrases)
        if isinstance(audio, str | PathLike):
            with error_context(str(audio)):
                return transcribe_file(transcriber, Path(audio), FileRequest())[0]
        if not sample_rate:
            raise InputError("expected the sample_rate of an array")
        check_rate(sample_rate)
        samples = as_channels(audio)
        starts = range(0, len(samples), _BLOCK_SAMPLES)
        blocks = ((as_float(samples[start : start + _BLOCK_SAMPLES]), sample_rate) for start in starts)
        return transcribe_blocks(transcriber, blocks, split_channels=False)[0]

    def stream(
        self,
        packets: Iterable[Packet],
        sample_rate: int,
        endpoint: Mapping[str, object] | None = None,
        *,
        phrases: Iterable[str] | None = None,
    ) -> Iterator[Transcript]:
        """Partial results as `packets` arrive, and a final one for each utterance that has words.

        A packet is an array, or bytes of 16-bit mono samples. `endpoint` changes Kaldi's rules, by their option names.
        """
        system = self._loaded.get().live.with_phrases(phrases)
        yield from live_results(system, as_pcm(packets, sample_rate), sample_rate, endpoint or {})

    def close(self) -> None:
        """Release the model."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _path(name: FileName | None) -> Path | None:
    return None if name is None else Path(name).absolute()
