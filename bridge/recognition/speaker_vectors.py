"""X-vectors, which describe the voice in an utterance, from a speaker model as Vosk publishes one."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bridge.arrays import Array
from bridge.audio.resampler import Resampler
from bridge.errors import InputError
from bridge.features.options import MfccOptions
from bridge.features.spectrum import KaldiSpectrum
from bridge.importer.prepare import prepare
from bridge.kaldi.objects import checked_parameters, open_object
from bridge.kaldi.options import read_config
from bridge.model.description import EXTRA_CONTEXT, MARGINS
from bridge.model.device import CPU
from bridge.model.layout import VOSK_FLAT
from bridge.model.session import Session
from bridge.model.source import open_source
from bridge.recognition.result import LatticeResult, Result
from bridge.system.endpoints import LONGEST_UTTERANCE_SECONDS
from bridge.system.system import System

# These three are built into Vosk. The last are the phones of silence in its flat layout.
_LEAST_FRAMES, _MEAN_FRAMES, _FLAT_SILENCES = 50, 300, range(1, 11)


class SpeakerModel:
    """A folder's front end, x-vector network and whitening. Any number of threads may use it."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.spectrum = KaldiSpectrum(read_config(MfccOptions, folder / "mfcc.conf"))
        content, description = prepare(stack.enter_context(open_source(folder / "final.ext.raw")))
        with open_object(folder / "mean.vec") as reader:
            self._mean = checked_parameters(reader.array(1))
        with open_object(folder / "transform.mat") as reader:
            self._transform = checked_parameters(reader.array(2))
        sizes = self.spectrum.dim, len(self._mean), self._transform.shape[1]
        if not description.chunking or sizes != (description.input_dim, *[description.output_dim] * 2):
            raise InputError(
                f"{folder}: expected an nnet3 network whose sizes fit mfcc.conf, mean.vec and transform.mat"
            )
        self._session, self._context = Session(content, CPU, 1), description.context or (0, 0)

    def vector(self, features: Array) -> Array:
        """The x-vector of some frames of speech. Its length is the square root of its size."""
        starts = (np.arange(count := len(features)) - _MEAN_FRAMES // 2).clip(0, max(count - _MEAN_FRAMES, 0))
        sums, width = np.pad(features, ((1, 0), (0, 0))).cumsum(axis=0, dtype=float), min(count, _MEAN_FRAMES)
        frames = (features - (sums[starts + width] - sums[starts]) / width).astype(np.float32)
        # Only the output at the first frame is wanted. All the other frames are its context.
        margins = np.array([self._context[0], count - 1 - self._context[0]])
        feed = {"input": frames[None], MARGINS: margins, EXTRA_CONTEXT: margins - self._context}
        whitened = self._transform @ (self._session.run(["output"], feed)[0][0, 0] - self._mean)
        return np.asarray(whitened * math.sqrt(len(whitened)) / np.linalg.norm(whitened))


class SpeakerAudio:
    """Keeps the last minutes of a stream's audio, for the x-vectors of its results."""

    def __init__(self, model: SpeakerModel, system: System, rate: int, start: float) -> None:
        self._model, self._system, self._rate, self._start = model, system, rate, start
        self._blocks: deque[Array] = deque()
        self._samples = 0

    def push(self, samples: Array) -> None:
        """Take the stream's next samples."""
        self._blocks.append(samples.copy())
        self._samples += len(samples)
        while self._samples - len(self._blocks[0]) > 2 * LONGEST_UTTERANCE_SECONDS * self._rate:
            dropped = len(self._blocks.popleft())
            self._samples, self._start = self._samples - dropped, self._start + dropped / self._rate

    def describe(self, results: Sequence[Result]) -> dict[str, object]:
        """Vosk's fields for the voice in those utterances; none if they have too little speech."""
        audio = np.concatenate([np.empty(0, np.float32), *self._blocks])
        parts = [self._speech(audio, result) for result in results if isinstance(result, LatticeResult)]
        if (count := sum(map(len, parts))) < _LEAST_FRAMES:
            return {}
        return {"spk": self._model.vector(np.concatenate(parts)).tolist(), "spk_frames": count}

    def _speech(self, audio: Array, result: LatticeResult) -> Array:
        """The features of an utterance's frames that are no silence, as far as its audio has been kept."""
        spectrum, live = self._model.spectrum, self._system.live
        (origin, alignment), aligner = result.alignment(), live.decoder.graphs.own.words.aligner
        start = max(origin, self._start)
        first, end = (max(round((time - self._start) * self._rate), 0) for time in (start, result.end + 0.1))
        features = spectrum.compute(Resampler(self._rate, spectrum.rate).whole(audio[first:end]))
        is_flat = self._system.setup.model_folder.layout is VOSK_FLAT
        silences = _FLAT_SILENCES if is_flat else live.endpoints.silence_phones
        if silences or not aligner:
            is_silent = np.isin(live.decoder.transitions.phones[alignment], silences)
        else:
            is_silent = aligner.is_silence(alignment)
        times = start - origin + (np.arange(len(features)) + 0.5) * spectrum.shift / spectrum.rate
        frames = (times / self._system.frame_seconds).astype(int)
        return np.asarray(features[~np.append(is_silent, True).take(frames, mode="clip")])
