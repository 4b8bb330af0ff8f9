"""Vosk's transcripts of WAV files, in the form of `transcribe --format json`. Usage: MODEL WAV..."""

import json
import sys
import wave
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PACKET_SAMPLES = 4000  # as in Vosk's own examples


def load(folder: str) -> Any:
    """A model that says nothing as it works."""
    import vosk

    vosk.SetLogLevel(-1)
    return vosk.Model(folder)


def recognise(model: Any, packets: Iterable[bytes], rate: int) -> list[dict[str, object]]:
    """The words of one recording, which gets a recogniser of its own."""
    import vosk

    recognizer = vosk.KaldiRecognizer(model, rate)
    recognizer.SetWords(True)
    results = [recognizer.Result() for packet in packets if recognizer.AcceptWaveform(packet)]
    return words_of([*results, recognizer.FinalResult()])


def words_of(results: Iterable[str]) -> list[dict[str, object]]:
    """The words in some of Vosk's answers."""
    found = (word for result in results for word in json.loads(result).get("result", []))
    return [{"word": word["word"], "confidence": word["conf"]} for word in found]


def read_packets(name: str, samples: int = _PACKET_SAMPLES) -> tuple[list[bytes], int]:
    """A WAV file's packets, and its rate. With no `samples`, a packet is 100 ms."""
    with wave.open(name) as audio:
        return list(iter(lambda: audio.readframes(samples or audio.getframerate() // 10), b"")), audio.getframerate()


if __name__ == "__main__":
    loaded = load(sys.argv[1])
    for path in sys.argv[2:]:
        print(json.dumps({"key": Path(path).stem, "words": recognise(loaded, *read_packets(path))}))
