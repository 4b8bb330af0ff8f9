"""online2-wav-nnet3-latgen-faster against Kaldi's, on a random network, whose every score shows in its costs."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.kaldi.readers import read_objects
from bridge.lattice.paths import CheapestPaths, path_alignment, total_costs
from bridge.lattice.reader import read_lattice

from speech_systems import RATE, WAVS, flat_layout, online_layout, samples, write_scp
from support import BRIDGE, refused, server, shell

NAME = "online2-wav-nnet3-latgen-faster"
# Wide enough to leave neither side a search error.
SEARCH = "--acoustic-scale=0.1 --beam=30 --max-active=100000 --lattice-beam=1"
FILES = "model/final.mdl model/graph/HCLG.fst ark:spk2utt 'ark,s,cs:wav-copy scp,p:wav.scp ark:- |' ark:lat"
# A random network's silence is anywhere, so a third of the phones stand for it.
SILENCE = ":".join(map(str, range(1, 170, 3)))
WEIGHTING = f"--ivector-silence-weighting.silence-phones={SILENCE} --ivector-silence-weighting.silence_weight="
ENDPOINTS = f"--do-endpointing --endpoint.silence-phones={SILENCE} "
ENDPOINTS += "--endpoint.rule5.min-utterance-length=4 --endpoint.rule4.min-trailing-silence=0.1"


def lay_out(*, is_recurrent=False, extractor=""):
    online_layout(flat_layout("flat", is_recurrent=is_recurrent), "model")
    shell("sed -i s,/export/recipe/exp/tdnn_online,model, model/conf/*; echo --dither=0 >> model/conf/mfcc.conf")
    shell(f"echo '{extractor}' >> model/conf/ivector_extractor.conf")
    # Where paths tie, which is taken would change how long a transition-id lasts.
    untie = "awk 'NF > 2 { $5 += NR * 7 % 101 / 101 } 1'"
    shell(f"fstprint flat/HCLG.fst | {untie} | fstcompile > model/graph/HCLG.fst")
    soundfile.write("long.wav", np.concatenate([samples(path) for path in WAVS[5:8]]), RATE)
    keys = [path.stem for path in (*WAVS[:3], Path("long.wav"))]
    write_scp([*WAVS[:3], Path("long.wav")])
    Path("spk2utt").write_text(f"a {keys[0]} {keys[1]}\nb {keys[2]} lacking {keys[3]}\n")


def decode(options, line=""):
    """Each utterance's frames, and their best paths' costs with the acoustic scale taken off."""
    log = shell(f"{line} {NAME} --config=model/conf/online.conf {SEARCH} {options} {FILES}").stderr
    assert ("kaldi-bridge" in log, "Handing over" in log) == (bool(line), False)
    assert "Did not find audio for utterance lacking" in log
    frames, costs = {}, []
    for key, lattice in read_objects("ark:lat", read_lattice):
        paths = CheapestPaths(lattice, total_costs(lattice, 10))
        frames[key] = len(path_alignment(lattice, paths.best))
        costs.append(paths.to_end[0])
    return frames, costs


def assert_as_kaldi(options, ours=""):
    frames, costs = decode(options)
    assert len(frames) == 4
    assert decode(f"{options} {ours}", f'eval "$({BRIDGE} env)";') == (frames, pytest.approx(costs, abs=0.1))
    return frames, costs


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_the_timing_of_ivectors(is_recurrent):
    lay_out(is_recurrent=is_recurrent)
    cmvn = "--cmvn-config=model/conf/online_cmvn.conf --global-cmvn-stats=model/ivector_extractor/global_cmvn.stats"
    options = ["--frames-per-chunk=20", "--online=false", f"--chunk-length=0.5 --extra-left-context-initial=4 {cmvn}"]
    costs = [assert_as_kaldi(each)[1] for each in options]
    assert costs[0] != pytest.approx(costs[1], abs=0.5)
    with server("model/final.mdl") as served:
        assert_as_kaldi("", f"--server={served.address}")


def test_ivectors_that_change_only_once_a_period():
    lay_out(extractor="--use-most-recent-ivector=false")
    Path("spk2utt").write_text("".join(f"{key} {key}\n" for key in Path("spk2utt").read_text().split() if len(key) > 1))
    assert_as_kaldi("--chunk-length=0.05")


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_silence_weighting_and_endpoints(is_recurrent):
    lay_out(is_recurrent=is_recurrent)
    whole, plain = decode("")
    assert assert_as_kaldi(f"{WEIGHTING}0.001")[1] != pytest.approx(plain, abs=0.5)
    assert_as_kaldi(f"{WEIGHTING}0 --ivector-silence-weighting.max-state-duration=3 --frames-per-chunk=20")
    assert assert_as_kaldi(ENDPOINTS)[0] != whole
    assert_as_kaldi(f"{ENDPOINTS} {WEIGHTING}0.001 --chunk-length=0.4")


def test_what_does_not_fit_is_named():
    lay_out()
    files = ["model/final.mdl", "model/graph/HCLG.fst", "ark:spk2utt", "scp:wav.scp", "ark:lat"]
    for options, message in (
        (["--mfcc-config=model/conf/mfcc.conf"], r"have \(13, 0\) dimensions, but model/final.mdl takes \(13, 7\)"),
        (["--config=model/conf/online.conf", "--do-endpointing"], "needs --endpoint.silence-phones"),
        (["--config=model/conf/online.conf", "--endpoint.rule9.x=1"], "Invalid option"),
    ):
        assert re.search(message, refused(NAME, *options, *files))
