"""Vosk's transcripts of WAV files, in the form of `transcribe --format json`. Usage: MODEL WAV..."""

import json
import sys
import wave
from pathlib import Path

import vosk

_PACKET_SAMPLES = 4000  # as in Vosk's own examples


def main() -> None:
    """Each file gets a recogniser of its own."""
    vosk.SetLogLevel(-1)
    model = vosk.Model(sys.argv[1])
    for name in sys.argv[2:]:
        with wave.open(name) as audio:
            recognizer, results = vosk.KaldiRecognizer(model, audio.getframerate()), []
            recognizer.SetWords(True)
            while packet := audio.readframes(_PACKET_SAMPLES):
                if recognizer.AcceptWaveform(packet):
                    results.append(recognizer.Result())
        found = (
            word for result in (*results, recognizer.FinalResult()) for word in json.loads(result).get("result", [])
        )
        words = [{"word": word["word"], "confidence": word["conf"]} for word in found]
        print(json.dumps({"key": Path(name).stem, "words": words}))


main()
