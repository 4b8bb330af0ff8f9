"""Make a data folder of 16 kHz recordings from the demo's 8 kHz ones: resample.py CORPUS_DIR DATA_DIR"""

import shutil
import sys
from pathlib import Path

import numpy as np
import soundfile

RATE = 16000

corpus, data = map(Path, sys.argv[1:])
(data / "wav").mkdir(parents=True, exist_ok=True)
shutil.copy(corpus / "text", data)
with (data / "wav.scp").open("w") as scp:
    for path in sorted(corpus.glob("wav/*.wav")):
        samples, rate = soundfile.read(path)
        resampled = np.fft.irfft(np.fft.rfft(samples), len(samples) * RATE // rate) * RATE / rate
        soundfile.write(data / "wav" / path.name, resampled.clip(-1, 1), RATE)
        print(path.stem, data / "wav" / path.name, file=scp)
