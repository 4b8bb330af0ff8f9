import gzip
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from bridge.kaldi.text import read_map

from support import BRIDGE, ROOT, bridge, dnn, refused, run, server, shell, write_table

DECODE = ["decode", "--model", "exp", "--graph", "graph", "--data", "data", "--out", "out"]
PIPELINE = """set -o pipefail
nnet-forward --no-softmax=true --prior-scale=1.0 --feature-transform=exp/final.feature_transform \
  --class-frame-counts=exp/ali_train_pdf.counts --use-gpu=no "$0" \
  "ark,s,cs:apply-cmvn --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:data/feats.scp ark:- |" ark:- |
latgen-faster-mapped --max-active=7000 --beam=13 --lattice-beam=8 --acoustic-scale=0.1 --allow-partial=true \
  exp/final.mdl graph/HCLG.fst ark:- ark:/dev/null ark,t:-"""


def best_paths(folder):
    return shell(f"gunzip -c {folder}/lat.*.gz | lattice-best-path --acoustic-scale=0.1 ark:- ark,t:- | sort").stdout


def test_the_env_line_keeps_kaldis_best_paths(few):
    expected = run("bash", "-c", PIPELINE, "exp/final.nnet").stdout
    bridge("import", "exp/final.nnet", "model.onnx")
    with server("exp") as served:
        for address, where in (("", "in this process"), (served.address, "on the server")):
            for model in ("exp/final.nnet", "model.onnx"):
                script = f'eval "$({BRIDGE} env)"\n{PIPELINE}'
                done = run("bash", "-c", script, model, env={"KALDI_BRIDGE_SERVER": address})
                assert done.stdout == expected
                assert where in done.stderr


def test_kaldis_unmodified_decode_script(digits, stock_scripts):
    def decode(name, *options, address=""):
        arguments = ["--nj", "2", "--skip-scoring", "true", *options, "exp/dnn/graph", "data/test"]
        run("steps/nnet/decode.sh", *arguments, f"exp/dnn/{name}", env={"KALDI_BRIDGE_SERVER": address})
        return best_paths(f"exp/dnn/{name}"), Path(f"exp/dnn/{name}/log/decode.1.log").read_text()

    expected, _ = decode("kaldi")
    assert len(expected.splitlines()) == 66
    bridge("import", "exp/dnn", "model.onnx")
    with Path("path.sh").open("a") as file:
        file.write(f'eval "$({BRIDGE} env)"\n')
    with server("exp/dnn") as served:
        for address, where in (("", "in this process"), (served.address, "on the server")):
            for options in ([], ["--nnet", "model.onnx"]):
                paths, log = decode("ours", *options, address=address)
                assert paths == expected
                assert where in log


def test_make_decode_gives_kaldis_wer(digits, tmp_path):
    names = {"MODEL": "exp/dnn", "GRAPH": "exp/dnn/graph", "DATA": "data/test", "OUT": "out"}
    inside = run("make", "-f", ROOT / "Makefile", "decode", "NJ=3", *(f"{k}={v}" for k, v in names.items()))
    assert "%WER 0.67 [ 2 / 300" in inside.stdout
    outside = run("make", "-C", ROOT, "decode", *(f"{k}={tmp_path / v}" for k, v in names.items()))
    assert "%WER 0.67 [ 2 / 300" in outside.stdout
    assert len(Path("out/ctm").read_text().splitlines()) == len(Path("out/text").read_text().split()) - 66


def test_the_decode_folder(few):
    expected = run("bash", "-c", PIPELINE, "exp/final.nnet").stdout
    bridge(*DECODE, "--nj", "100")
    assert Path("out/num_jobs").read_text() == "6\n"
    done = bridge(*DECODE, "--nj", "2")
    assert "6/6" in done.stderr
    assert done.stdout == Path("out/wer").read_text()
    assert sorted(path.name for path in Path("out").glob("lat.*")) == ["lat.1.gz", "lat.2.gz"]
    assert sorted(best_paths("out").splitlines()) == sorted(expected.splitlines())
    assert gzip.decompress(Path("out/lat.1.gz").read_bytes()).startswith(b"call-fwd-no-ans ")
    ctm = [line.split() for line in Path("out/ctm").read_text().splitlines()]
    lengths = read_map("feat-to-len scp:data/feats.scp ark,t:- |")
    for key, words in read_map("out/text").items():
        rows = [row for row in ctm if row[0] == key]
        assert [row[4] for row in rows] == words.split()
        assert 0.7 < (float(rows[-1][2]) + float(rows[-1][3])) / (int(lengths[key]) * 0.01) <= 1.001


def test_odd_names_and_files_as_people_save_them(few):
    bridge(*DECODE)
    odd = Path("""it's "a" $(touch hacked) `b` folder;""")
    for name in ("exp", "graph", "data"):
        shutil.copytree(name, odd / name)
    for name in ("data/feats.scp", "data/text", "data/utt2spk", "data/cmvn.scp", "exp/cmvn_opts"):
        lines = (odd / name).read_text().splitlines()[::-1]
        (odd / name).write_bytes("\r\n\r\n".join(line.replace(" ", "\t", 1) for line in lines).encode("utf-8-sig"))
    (odd / "data/text").write_bytes((odd / "data/text").read_bytes().replace(b" ", "\u00a0".encode()))
    names = {"MODEL": "exp", "GRAPH": "graph", "DATA": "data", "OUT": "out"}
    run("make", "-f", ROOT / "Makefile", "decode", *(f"{k}={odd / v}" for k, v in names.items()))
    for name in ("text", "ctm", "wer"):
        assert (odd / "out" / name).read_text() == Path("out", name).read_text()
    assert not Path("hacked").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("exp/delta_opts").write_text("--delta-order=1"), "26 columns after .*add-deltas.* takes 13"),
        (lambda: Path("exp/ali_train_pdf.counts").write_text("[ 1 2 ]"), "2 counts, but .* has 288 outputs"),
        (lambda: dnn("exp/final.nnet", inputs=143, pdfs=9), "288 pdfs, but .* has 9 outputs"),
        (lambda: os.remove("exp/ali_train_pdf.counts"), "expected ali_train_pdf.counts"),
        (lambda: os.remove("data/cmvn.scp"), "cmvn.scp: No such file"),
        (lambda: os.remove("graph/HCLG.fst"), "HCLG.fst"),
        (lambda: os.symlink("data", "out"), "is a data folder"),
    ],
)
def test_mismatches_stop_it_before_any_job(few, change, message):
    change()
    assert re.search(message, refused(*DECODE))
    assert not Path("out/log").exists()


def test_every_utterance_is_accounted_for(few):
    bridge(*DECODE)
    first = Path("data/feats.scp").read_text().split()[1]
    with Path("data/feats.scp").open("a") as file:
        file.write(f"speakerless {first}\nempty empty.mat\n")
    shell("echo [ ] > empty.mat; echo empty allison >> data/utt2spk")
    assert "2 utterances were not decoded" in refused(*DECODE, "--nj=2")
    assert Path("out/skipped").read_text() == "empty\nspeakerless\n"
    assert len(read_map("out/text")) == 6
    assert not Path("out/wer").exists()

    write_table("ark:nan.ark", {"k": np.full((9, 13), np.nan, np.float32)})
    shell("echo zz nan.ark:2 >> data/feats.scp; echo zz allison >> data/utt2spk")
    assert "utterance zz: NaN or inf" in refused(*DECODE, "--nj", "2")
    assert len(read_map("out/text")) == 6
    assert "zz" in Path("out/skipped").read_text().split()


def test_a_source_tree_is_found_and_a_wrong_path_is_not_passed_over(few, tmp_path):
    decoder = Path(shutil.which("latgen-faster-mapped"))
    Path("tree/src").mkdir(parents=True)
    Path("tree/src/bin").symlink_to(decoder.parent)
    show = ["make", "-s", "-f", ROOT / "kaldi_recipes/kaldi_vars.mk", "--eval", "show: ; @echo $$KALDI_PATH"]
    assert run(*show, env={"KALDI_PATH": "", "KALDI_ROOT": "tree"}).stdout == "tree\n"
    on_path = run(*show, env={"KALDI_PATH": "", "KALDI_ROOT": "unbuilt"}).stdout.strip()
    assert decoder.resolve().is_relative_to(on_path)
    assert "KALDI_PATH is exp" in refused(*DECODE, env={"KALDI_PATH": "exp"})
