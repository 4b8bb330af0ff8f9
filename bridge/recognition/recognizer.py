"""Speech recognition for Python programs."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from numpy.typing import ArrayLike

from bridge.audio.packets import Packet
from bridge.audio.samples import as_blocks, check_rate
from bridge.engine.engine import EngineResources
from bridge.errors import InputError, error_context
from bridge.features.front_end import FeatureOverrides
from bridge.forks import PerProcess
from bridge.model.device import Precision
from bridge.recognition.stream import POLICIES, Policy, Stream
from bridge.recognition.transcription import transcribe_blocks, transcribe_file, transcribe_live
from bridge.system.discovery import DecodeOverrides
from bridge.system.system import System
from bridge.transcripts.phrase_lists import listed_phrases
from bridge.transcripts.request import Request, check_text
from bridge.transcripts.transcript import Transcript
from bridge.transcripts.vocabulary import Lines, check_terms

FileName = str | PathLike[str]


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
        load = functools.partial(System.open, Path(model).absolute(), overrides, resources)
        self._system = PerProcess(load, "the recognizer")
        weakref.finalize(self, self._system.close)

    def transcribe(
        self,
        audio: FileName | ArrayLike,
        sample_rate: int | None = None,
        *,
        phrases: Iterable[str] | None = None,
        vocabulary: Lines | None = None,
        nbest: int = 0,
        lattice: bool = False,
    ) -> Transcript:
        """The words of a file, or of an array at `sample_rate`. Channels are mixed.

        An array is [samples] or [samples, channels], of int16, or of floats between -1 and 1. With `phrases`, any
        other speech comes out as the unknown word. A `vocabulary` is favoured, and its new words are added.
        `nbest` and `lattice` ask for those fields of the transcript.
        """
        request = Request(listed_phrases(phrases), nbest, lattice, vocabulary=check_terms(vocabulary))
        return self._whole(audio, sample_rate, request)

    def align(
        self, audio: FileName | ArrayLike, text: str, sample_rate: int | None = None, *, vocabulary: Lines | None = None
    ) -> Transcript:
        """Give times to the known `text` of a file or an array. The result's `alignment` has each of its words."""
        return self._whole(audio, sample_rate, Request(vocabulary=check_terms(vocabulary), text=check_text(text)))

    def _whole(self, audio: FileName | ArrayLike, sample_rate: int | None, request: Request) -> Transcript:
        system = self._system.get()
        if isinstance(audio, str | PathLike):
            with error_context(str(audio)):
                return transcribe_file(system, Path(audio), request)[0]
        if not sample_rate:
            raise InputError("expected the sample_rate of an array")
        check_rate(sample_rate)
        return transcribe_blocks(system, ((block, sample_rate) for block in as_blocks(audio)), request)[0]

    def stream(
        self,
        packets: Iterable[Packet],
        sample_rate: int,
        endpoint: Mapping[str, object] | None = None,
        *,
        phrases: Iterable[str] | None = None,
        vocabulary: Lines | None = None,
        nbest: int = 0,
    ) -> Iterator[Transcript]:
        """Partial results as `packets` arrive, and a final one for each utterance that has words.

        A packet is an array, or bytes of 16-bit mono samples. `endpoint` changes Kaldi's rules, by their option names.
        """
        request = Request(listed_phrases(phrases), nbest, endpoint=endpoint or {}, vocabulary=check_terms(vocabulary))
        yield from transcribe_live(self._system.get(), packets, sample_rate, request)

    def open_stream(
        self,
        sample_rate: int,
        endpoint: Mapping[str, object] | None = None,
        *,
        phrases: Iterable[str] | None = None,
        vocabulary: Lines | None = None,
        segmenter: Literal["endpoints", "pauses", "given"] = "endpoints",
        adaptation: Literal["running", "whole", "kaldi"] | None = None,
    ) -> Stream:
        """A stream to push audio into. By default it is a live one; each segmenter has its usual adaptation."""
        usual = dict(POLICIES.values()).get(segmenter, "")
        request = Request(listed_phrases(phrases), endpoint=endpoint or {}, vocabulary=check_terms(vocabulary))
        return Stream(self._system.get(), sample_rate, request, Policy(segmenter, adaptation or usual))

    def close(self) -> None:
        """Release the model."""
        self._system.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _path(name: FileName | None) -> Path | None:
    return None if name is None else Path(name).absolute()
