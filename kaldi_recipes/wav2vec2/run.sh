#!/usr/bin/env bash
# Export facebook/wav2vec2-base-960h, build a CTC graph, and decode the demo's held-out recordings.
set -euo pipefail
[[ $# == 1 ]] || { echo "usage: [SOUNDS_ROOT=DIR] $0 OUT_DIR" >&2; exit 2; }
recipe=$(dirname -- "$(realpath -- "$0")")
export SOUNDS_ROOT=${SOUNDS_ROOT:+$(realpath -- "$SOUNDS_ROOT")}
mkdir -p -- "$1"
cd -- "$1"

# The language model sees only the training half, which has none of the test sentences.
"$recipe/../demo/corpus.sh"
python "$recipe/../demo/prepare_lm.py" --arpa corpus/train/text > lm.arpa
python "$recipe/resample.py" corpus/test data
python "$recipe/export.py" facebook/wav2vec2-base-960h exported.onnx tokens.txt

kaldi-bridge import exported.onnx model.onnx --tokens tokens.txt
kaldi-bridge mkgraph --tokens tokens.txt --lm lm.arpa graph
kaldi-bridge decode --model model.onnx --graph graph --data data --out decode
