"""The command lines that Kaldi's scripts give our program names do the same with the `env` line as without it."""

from pathlib import Path

import numpy as np
import pytest

from support import BRIDGE, assert_same, layer, nnet1, nnet3, read_table, run, shell, write_table

SETUP = """set -e -o pipefail
feats="ark,s,cs:apply-cmvn --norm-vars=false --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:data/feats.scp ark:- |"
transform=exp/final.feature_transform
forward="nnet-forward --no-softmax=true --prior-scale=1.0 --feature-transform=$transform
  --class-frame-counts=exp/ali_train_pdf.counts --use-gpu=no exp/final.nnet"
scores="$feats $(echo $forward) ark:- ark:- |"
words="--word-symbol-table=graph/words.txt"
# The nnet3 model is random, so at a narrow beam its paths would depend on the order of the tokens.
search="--max-active=7000 --min-active=200 --beam=40 --lattice-beam=3 --acoustic-scale=0.1"
chunks="--online-ivectors=scp:ivector_online.scp --online-ivector-period=10 --frame-subsampling-factor=3
  --frames-per-chunk=50 --extra-left-context=0 --extra-right-context=0 --extra-left-context-initial=-1
  --extra-right-context-final=-1"
"""
# Each leaves matrices in out.ark, lattices in lat.gz, or text on stdout.
COMMANDS = {
    "nnet/train.sh, normalisation": 'nnet-forward --print-args=true --use-gpu=yes $transform "$feats" ark:- | '
    "compute-cmvn-stats ark:- - | copy-matrix --binary=false - - | (echo -n 'k '; cat) > out.ark",
    "nnet/train.sh, dimensions": """set +o pipefail; feat-to-dim "$feats nnet-forward $transform ark:- ark:- |" -
        model='nnet-concat exp/final.feature_transform "transf-to-nnet lda.mat - |" - |'
        feat-to-dim "$feats nnet-forward '$model' ark:- ark:- |" -""",
    "nnet/pretrain_dbn.sh": 'nnet-forward --print-args=false --use-gpu=yes "nnet-concat $transform 1.dbn - |" '
    '"$feats" ark:- | copy-feats ark:- ark:out.ark',
    "nnet/make_priors.sh": 'nnet-forward --use-gpu=optional --feature-transform=$transform exp/final.nnet "$feats" '
    "ark:- | copy-feats ark:- ark:out.ark",
    "nnet/make_bn_feats.sh": 'nnet-forward --use-gpu=no $transform "$feats" ark,scp:out.ark,out.scp; cat out.scp',
    "nnet/decode.sh": '$forward "$feats" ark:- | latgen-faster-mapped $search --max-mem=50000000 --allow-partial=true '
    '$words exp/final.mdl graph/HCLG.fst ark:- "ark:|gzip -c > lat.gz"',
    "nnet/decode.sh, threads": '$forward "$feats" ark:- | latgen-faster-mapped-parallel --num-threads=2 $search '
    '--allow-partial=true $words exp/final.mdl graph/HCLG.fst ark:- "ark:|gzip -c > lat.gz"',
    "nnet/align.sh": "gunzip -c fsts.gz | latgen-faster-mapped --acoustic-scale=0.1 --beam=10 --lattice_beam=2 $words "
    'exp/final.mdl ark:- "$scores" "ark:|gzip -c >lat.gz"',
    "nnet/make_denlats.sh": """awk '{print $1, "| gzip -c > lat-" $1 ".gz"}' data/feats.scp > store.scp
        latgen-faster-mapped $search --max-mem=20000000 $words exp/final.mdl graph/HCLG.fst "$scores" scp:store.scp
        sed 's/| gzip -c >/gunzip -c/; s/$/ |/' store.scp | lattice-copy scp,p:- "ark:| gzip -c > lat.gz" """,
    "nnet3/decode.sh": "nnet3-latgen-faster $chunks --minimize=false $search --allow-partial=true $words final.mdl "
    'graph/HCLG.fst "$feats" "ark:|lattice-scale --acoustic-scale=10.0 ark:- ark:- | gzip -c >lat.gz"',
    "nnet3/decode.sh, threads": "nnet3-latgen-faster-parallel --num-threads=2 $chunks --minimize=true $search "
    '--allow-partial=true $words final.mdl graph/HCLG.fst "$feats" "ark:|gzip -c >lat.gz"',
    "nnet3/decode.sh, GPU": "nnet3-latgen-faster-batch --num-threads=2 $chunks --minimize=false $search "
    '--allow-partial=true $words final.mdl graph/HCLG.fst "$feats" "ark:|gzip -c >lat.gz"',
    "nnet3/align_lats.sh": "nnet3-latgen-faster --acoustic-scale=0.1 $chunks --beam=40 --lattice-beam=2 "
    '--allow-partial=false --word-determinize=false final.mdl "ark:gunzip -c fsts.gz |" "$feats" '
    '"ark:|gzip -c >lat.gz"',
    "nnet3/make_denlats.sh": "nnet3-latgen-faster $chunks --minimize=false --determinize-lattice=false "
    "--word-determinize=false --phone-determinize=false $search --allow-partial=true --max-mem=20000000 $words "
    'final.mdl graph/HCLG.fst "$feats" "ark:|lattice-determinize-non-compact --acoustic-scale=0.1 --prune=true '
    '--beam=2 ark:- ark:- | gzip -c >lat.gz"',
    "nnet3/compute_output.sh": 'nnet3-compute --use-gpu=no $chunks final.mdl "$feats" '
    '"ark:| copy-feats --compress=false ark:- ark,scp:out.ark,out.scp"',
    "nnet3/compute_output.sh, GPU": 'nnet3-compute-batch --use-gpu=yes $chunks final.mdl "$feats" ark:out.ark',
    "nnet3/make_bottleneck_features.sh": 'nnet3-compute --use-gpu=yes $chunks "nnet3-am-copy --raw=true final.mdl -|" '
    '"$feats" ark:- | copy-feats ark:- ark:out.ark',
}


@pytest.fixture
def recipe(few):
    shell("head -3 data/feats.scp > three; mv three data/feats.scp")
    shell("sed 's| .*| graph/HCLG.fst|' data/feats.scp | fstcopy scp:- ark:- | gzip -1 > fsts.gz")
    nnet1("1.dbn", ("AffineTransform", 143, 8), ("Sigmoid", 8, 8))
    Path("lda.mat").write_text(f"[ {' 1' * 143}\n{' 2' * 143} ]\n")
    config = "input-node name=input dim=13\ninput-node name=ivector dim=3\noutput-node name=output input=a\n"
    inputs = "Append(input, ReplaceIndex(ivector, t, 0))"
    nnet3("raw", config + layer("a", "Affine", inputs, "input-dim=16 output-dim=288 param-stddev=0.3"))
    run("nnet3-am-init", "exp/final.mdl", "raw", "final.mdl")
    lengths = {key: len(x) // 10 + 1 for key, x in read_table("scp:data/feats.scp").items()}
    write_table("ark,scp:iv.ark,ivector_online.scp", {key: np.ones((n, 3), "f") for key, n in lengths.items()})


def outcome(command, prefix=""):
    done = shell(f"rm -f out.ark lat.gz\n{prefix}\n{SETUP}{command}")
    matrices = read_table("ark:out.ark") if Path("out.ark").exists() else None
    best = "gunzip -c lat.gz | lattice-best-path --acoustic-scale=0.1 ark:- ark,t:-"
    return done.stdout + (shell(best).stdout if Path("lat.gz").exists() else ""), matrices, done.stderr


@pytest.mark.parametrize("script", COMMANDS)
def test_a_stock_command_line(recipe, script):
    text, matrices, _ = outcome(COMMANDS[script])
    our_text, our_matrices, log = outcome(COMMANDS[script], f'eval "$({BRIDGE} env)"')
    assert text or matrices
    assert our_text == text
    if matrices:
        assert_same(our_matrices, matrices)
    assert ("Handing over" in log) == ("--use-gpu=yes" in COMMANDS[script])
    assert "[kaldi-bridge" in log


def test_an_option_of_another_kaldi_goes_to_that_kaldi():
    Path("bin").mkdir()
    Path("bin/nnet-forward").write_text('#!/bin/sh\necho "$@"\n')
    Path("bin/nnet-forward").chmod(0o755)
    done = shell(f'PATH=$PWD/bin:$PATH; eval "$({BRIDGE} env)"; nnet-forward --time-shift=2 a b c')
    assert done.stdout == "--time-shift=2 a b c\n"
