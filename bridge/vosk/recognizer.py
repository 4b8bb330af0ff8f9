"""Vosk's recogniser, with its method names."""

import enum
import functools
import json
import os
import weakref
from dataclasses import replace
from typing import IO

from bridge.audio.samples import check_rate
from bridge.errors import InputError, error_context
from bridge.recognition.speaker_vectors import SpeakerAudio
from bridge.recognition.stream import POLICIES, Stream
from bridge.recognition.vosk_stream import VoskSettings, VoskStream
from bridge.transcripts.phrase_lists import check_grammar
from bridge.transcripts.request import Request, check_nbest
from bridge.transcripts.subtitles import Cue, cue_lines
from bridge.transcripts.vocabulary import Lines, check_terms
from bridge.vosk.model import Model, SpkModel


class EndpointerMode(enum.Enum):
    """How long a pause must be to end an utterance."""

    DEFAULT = 0
    SHORT = 1
    LONG = 2
    VERY_LONG = 3


_PAUSE_SCALES = {EndpointerMode.SHORT: 0.75, EndpointerMode.LONG: 1.5, EndpointerMode.VERY_LONG: 4.0}
_SRT_PACKET_BYTES = 4000


class KaldiRecognizer:
    """One speaker's audio on its way to words. Results are strings of JSON. One thread may use it at a time."""

    def __init__(self, model: Model, sample_rate: float, grammar_or_speaker: str | SpkModel | None = None, /) -> None:
        if not (isinstance(model, Model) and isinstance(grammar_or_speaker, str | SpkModel | None)):
            raise TypeError("Unknown arguments: expected a Model, a rate, and perhaps a grammar or a SpkModel")
        check_rate(sample_rate)
        self._model, self._rate = model, round(sample_rate)
        self._request, self._settings = Request(), VoskSettings()
        self._speaker_model: SpkModel | None = None
        self._opened: tuple[int, Stream, VoskStream] | None = None
        if isinstance(grammar_or_speaker, str):
            self.SetGrammar(grammar_or_speaker)
        elif grammar_or_speaker:
            self.SetSpkModel(grammar_or_speaker)

    def AcceptWaveform(self, data: bytes | bytearray | memoryview) -> int:
        """Take 16-bit mono samples. Returns 1 if an utterance has ended, and `Result` should be called; else 0."""
        with error_context("Failed to process waveform"):
            return int(self._vosk.accept(memoryview(data).tobytes()) and self._vosk.is_between_utterances)

    def Result(self) -> str:
        """End the utterance, and give its words."""
        return self._vosk.result()

    def PartialResult(self) -> str:
        """The words so far, which may yet change."""
        return self._vosk.partial()

    def FinalResult(self) -> str:
        """The words of all the remaining audio. More may follow, and times go on."""
        return self._vosk.final()

    def Reset(self) -> None:
        """Drop the utterance in progress."""
        self._vosk.drop()

    def SrtResult(self, stream: IO[bytes], words_per_line: int = 7) -> str:
        """Subtitles for all of a file of samples. `SetWords` must be on."""
        packets = iter(functools.partial(stream.read, _SRT_PACKET_BYTES), b"")
        results = [*(self.Result() for packet in packets if self.AcceptWaveform(packet)), self.FinalResult()]
        utterances = (json.loads(result).get("result", []) for result in results)
        lines = (words[at : at + words_per_line] for words in utterances for at in range(0, len(words), words_per_line))
        cues = (Cue(line[0]["start"], line[-1]["end"], [" ".join(word["word"] for word in line)]) for line in lines)
        return "".join(f"{text}\n" for n, cue in enumerate(cues, 1) for text in cue_lines(n, cue, is_vtt=False))

    def SetWords(self, enable_words: object) -> None:
        """Have results give each word's times and confidence."""
        self._settings.words = bool(enable_words)

    def SetPartialWords(self, enable_partial_words: object) -> None:
        """Have partial results give each word's times."""
        self._settings.partial_words = bool(enable_partial_words)

    def SetMaxAlternatives(self, max_alternatives: int) -> None:
        """Have results give up to that many readings; with 0, the one with the fewest expected errors."""
        check_nbest(max_alternatives)
        self._settings.alternatives = max_alternatives

    def SetNLSML(self, enable_nlsml: object) -> None:
        """Refuse to turn NLSML on."""
        if enable_nlsml:
            raise InputError("kaldi-bridge writes no NLSML: make it from the JSON that SetMaxAlternatives gives")

    def SetGrammar(self, grammar: str) -> None:
        """Hear only the words of a JSON list of sentences, in any order. "[]" brings back the model's own grammar."""
        try:
            request = replace(self._request, grammar=check_grammar(json.loads(grammar, strict=False)))
        except (ValueError, RecursionError) as error:
            raise InputError(f"expected a grammar as a JSON list of strings: {error}") from None
        self._hear(request)

    def SetVocabulary(self, vocabulary: Lines | None) -> None:
        """Favour some words and phrases, and add those that the model lacks. Vosk has no such method."""
        self._hear(replace(self._request, vocabulary=check_terms(vocabulary)))

    def _hear(self, request: Request) -> None:
        if self._opened:
            self._vosk.set_grammar(request)
        else:
            self._model.system.get().live.decoder.graphs.hearing(request)  # any error is raised here, not later
        self._request = request

    def SetEndpointerMode(self, mode: EndpointerMode) -> None:
        """Scale the pauses that end an utterance."""
        rules, scale = self._model.system.get().live.endpoints.rules, _PAUSE_SCALES.get(EndpointerMode(mode), 1)
        pauses = {f"rule{n}.min-trailing-silence": scale * rules[n - 1].min_trailing_silence for n in (2, 3, 4)}
        self._set_endpoints(pauses)

    def SetEndpointerDelays(self, t_start_max: float, t_end: float, t_max: float) -> None:
        """Set the seconds to wait for speech, the pause that ends an utterance, and an utterance's longest."""
        pauses = enumerate((t_start_max, t_end, t_end + 0.5, t_end + 1), 1)
        self._set_endpoints(
            {f"rule{n}.min-trailing-silence": t for n, t in pauses} | {"rule5.min-utterance-length": t_max}
        )

    def SetSpkModel(self, spk_model: SpkModel) -> None:
        """Have results give an x-vector of the voice, from the audio that follows."""
        self._speaker_model = spk_model
        if self._opened and self._opened[0] == os.getpid():
            self._follow_speaker(self._opened[1])

    def _set_endpoints(self, options: dict[str, float]) -> None:
        self._vosk.set_endpoints(options)
        self._request = replace(self._request, endpoint=options)

    @property
    def _vosk(self) -> VoskStream:
        """The stream, which is opened at its first use in each process, since none outlives a fork."""
        if not self._opened or self._opened[0] != os.getpid():
            system = self._model.system.get()
            stream = Stream(system, self._rate, self._request, POLICIES["live"])
            weakref.finalize(self, stream.close)
            self._opened = os.getpid(), stream, VoskStream(system, stream, self._settings)
            self._follow_speaker(stream)
        return self._opened[2]

    def _follow_speaker(self, stream: Stream) -> None:
        if self._speaker_model:
            audio = SpeakerAudio(self._speaker_model.model.get(), self._model.system.get(), self._rate, stream.seconds)
            stream.on_audio, self._settings.speaker = audio.push, audio.describe
