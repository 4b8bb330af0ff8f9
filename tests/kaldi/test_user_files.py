"""WAV headers and KALDI_PATH as they really come."""

import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import (
    BRIDGE,
    ROOT,
    onnx_model,
    outputs,
    run,
)


@pytest.mark.parametrize(("riff_size", "data_size"), [(0, 0), (36, 0), (0, 640), (2**32 - 1, 2**32 - 1)])
def test_a_piped_wav_that_does_not_know_its_size(riff_size, data_size):
    graph = "(float[B,T] input_values) => (float[B,T,1] logits) { logits = Unsqueeze(input_values, axis) }"
    onnx_model("m.onnx", graph, axis=[2])
    soundfile.write("whole.wav", np.random.default_rng(0).integers(-999, 999, 800, np.int16), 16000)
    content = Path("whole.wav").read_bytes()
    sizes = struct.pack("<I", riff_size), struct.pack("<I", data_size)
    Path("piped.wav").write_bytes(content[:4] + sizes[0] + content[8:40] + sizes[1] + content[44:])
    Path("wav.scp").write_text("piped cat piped.wav |\nwhole whole.wav\n")
    table = outputs(BRIDGE, "nnet-forward", "m.onnx", "scp:wav.scp")
    assert table["piped"].shape == (800, 1)
    assert np.array_equal(table["piped"], table["whole"])


@pytest.mark.parametrize(
    "typed",
    ["/home/me/my  kaldi  ", "~/my  kaldi # mine", '"/home/me/my  kaldi"', "'~/my  kaldi' ", "$(HOME)/my  kaldi"],
)
def test_kaldi_path_as_people_type_it(typed):
    settings = (ROOT / "kaldi_recipes/kaldi_vars.mk").read_text()
    Path("kaldi_vars.mk").write_text(settings.replace("KALDI_PATH ?=", f"KALDI_PATH ?= {typed}"))
    Path("find_kaldi.sh").symlink_to(ROOT / "kaldi_recipes/find_kaldi.sh")
    show = ["make", "-s", "-f", "kaldi_vars.mk", "--eval", 'show: ; @echo "$$KALDI_PATH"']
    assert run("env", "-u", "KALDI_PATH", *show, env={"HOME": "/home/me"}).stdout == "/home/me/my  kaldi\n"
