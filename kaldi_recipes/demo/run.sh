#!/usr/bin/env bash
# Train the demo's speech system and write it to OUT_DIR. Kaldi's programs must be on PATH.
set -euo pipefail
[[ $# == 2 ]] || { echo "usage: [SOUNDS_ROOT=DIR] $0 WORK_DIR OUT_DIR" >&2; exit 2; }
export LC_ALL=C OPENBLAS_NUM_THREADS=1

leaves=400
hidden=192
splice=5
learn_rates=(0.008 0.008 0.008 0.008 0.008 0.008 0.008 0.008 0.008 0.008 0.004 0.004 0.002 0.001 0.0005)
graph_scales=(--transition-scale=1.0 --self-loop-scale=0.1)

recipe=$(dirname -- "$(realpath -- "$0")")
mkdir -p -- "$1" "$2"
work=$(realpath -- "$1")
out=$(realpath -- "$2")
sounds=${SOUNDS_ROOT:+$(realpath -- "$SOUNDS_ROOT")}

# Relative paths keep the caller's folder names out of the pipes that Kaldi hands to a shell.
cd "$work"
rm -rf corpus data lang mono tri dnn decode
mkdir lang mono tri dnn decode
exec 3>&2 2>run.log
trap '[[ $? == 0 ]] || { tail -n 20 run.log; echo "$0 failed; see $work/run.log"; } >&3' EXIT

echo "1/7 Recordings and features"
SOUNDS_ROOT=$sounds "$recipe/corpus.sh"
mkdir corpus/exp
printf '%s\n' --sample-frequency=8000 --use-energy=false --dither=0 >corpus/exp/mfcc.conf
"$recipe/features.sh" corpus data/train train
cmvn_opts=(--norm-means=true --norm-vars=false)
apply-cmvn "${cmvn_opts[@]}" --utt2spk=ark:data/train/utt2spk scp:data/train/cmvn.scp \
  scp:data/train/feats.scp ark:data/normalised.ark
add-deltas ark:data/normalised.ark ark:data/deltas.ark

echo "2/7 Lexicon and language model"
python3 "$recipe/prepare_lang.py" data/train/text lang
for name in L L_disambig; do
  fstcompile --isymbols=lang/phones.txt --osymbols=lang/words.txt "lang/$name.txt" |
    fstarcsort --sort_type=olabel >"lang/$name.fst"
done
python3 "$recipe/prepare_lm.py" data/train/text |
  fstcompile --isymbols=lang/words.txt --osymbols=lang/words.txt | fstarcsort >lang/G.fst
awk 'NR == FNR { id[$1] = $2; next } { for (i = 2; i <= NF; i++) $i = id[$i]; print }' \
  lang/words.txt data/train/text >data/text.int

# Viterbi training of DIR/gmm.mdl from DIR/ali.ark, growing to the given number of Gaussians.
train_gmm() {
  local dir=$1 passes=$2 gaussians=$3 pass
  for ((pass = 1; pass <= passes; pass++)); do
    gmm-acc-stats-ali "$dir/gmm.mdl" ark:data/deltas.ark "ark:$dir/ali.ark" "$dir/stats"
    gmm-est --mix-up=$((gaussians * pass / passes)) "$dir/gmm.mdl" "$dir/stats" "$dir/gmm.mdl"
    gmm-align-compiled "${graph_scales[@]}" --acoustic-scale=0.1 --beam=10 --retry-beam=40 \
      "$dir/gmm.mdl" "ark:$dir/graphs.ark" ark:data/deltas.ark "ark:$dir/ali.ark"
  done
}

echo "3/7 Context-independent GMM"
gmm-init-mono --shared-phones=lang/sets.int --train-feats=ark:data/deltas.ark lang/topo \
  "$(feat-to-dim ark:data/deltas.ark -)" mono/gmm.mdl mono/tree
compile-train-graphs mono/tree mono/gmm.mdl lang/L.fst ark:data/text.int ark:mono/graphs.ark
align-equal-compiled ark:mono/graphs.ark ark:data/deltas.ark ark:mono/ali.ark
train_gmm mono 20 400

echo "4/7 Context-dependent GMM"
acc-tree-stats --ci-phones=1 mono/gmm.mdl ark:data/deltas.ark ark:mono/ali.ark tri/tree_stats
cluster-phones --pdf-class-list=0:1 tri/tree_stats lang/sets.int tri/questions.int
cat lang/position_questions.int >>tri/questions.int
compile-questions lang/topo tri/questions.int tri/questions
build-tree --max-leaves="$leaves" tri/tree_stats lang/roots.int tri/questions lang/topo tri/tree
gmm-init-model tri/tree tri/tree_stats lang/topo tri/gmm.mdl
convert-ali mono/gmm.mdl tri/gmm.mdl tri/tree ark:mono/ali.ark ark:tri/ali.ark
compile-train-graphs tri/tree tri/gmm.mdl lang/L.fst ark:data/text.int ark:tri/graphs.ark
train_gmm tri 12 2000

echo "5/7 Neural network"
dim=$(feat-to-dim ark:data/normalised.ark -)
inputs=$((dim * (2 * splice + 1)))
pdfs=$(tree-info tri/tree | awk '$1 == "num-pdfs" { print $2 }')
ali-to-pdf tri/gmm.mdl ark:tri/ali.ark ark:dnn/pdfs.ark
analyze-counts --binary=false --counts-dim="$pdfs" ark:dnn/pdfs.ark dnn/ali_train_pdf.counts
copy-transition-model tri/gmm.mdl dnn/final.mdl

echo "<Splice> <InputDim> $dim <OutputDim> $inputs <BuildVector> -$splice:$splice </BuildVector>" |
  nnet-initialize - dnn/splice.nnet
nnet-forward dnn/splice.nnet ark:data/normalised.ark ark:dnn/spliced.ark
compute-cmvn-stats ark:dnn/spliced.ark dnn/spliced_stats
cmvn-to-nnet dnn/spliced_stats dnn/normalise.nnet
nnet-concat --binary=false dnn/splice.nnet dnn/normalise.nnet dnn/final.feature_transform

# nnet-train-frmshuff's own shuffle ignores --randomizer-seed in recent Kaldi. For a repeatable
# network, each frame becomes an utterance of its own and the list of them is shuffled here.
nnet-forward dnn/normalise.nnet ark:dnn/spliced.ark ark,t:- |
  awk '$2 == "[" { key = $1; t = 0; next } { sub(/]/, ""); print key "-" t++, "[", $0, "]" }' |
  copy-feats ark:- ark,scp:dnn/frames.ark,dnn/frames.scp
copy-int-vector ark:dnn/pdfs.ark ark,t:- | awk '{ for (i = 2; i <= NF; i++) print $1 "-" (i - 2), $i }' |
  ali-to-post ark:- ark:dnn/targets.ark

nnet-initialize --seed=1 - dnn/0.nnet <<PROTO
<AffineTransform> <InputDim> $inputs <OutputDim> $hidden <BiasMean> -2 <BiasRange> 4 <ParamStddev> 0.1
<Sigmoid> <InputDim> $hidden <OutputDim> $hidden
<AffineTransform> <InputDim> $hidden <OutputDim> $hidden <BiasMean> -2 <BiasRange> 4 <ParamStddev> 0.2
<Sigmoid> <InputDim> $hidden <OutputDim> $hidden
<AffineTransform> <InputDim> $hidden <OutputDim> $pdfs <BiasMean> 0 <BiasRange> 0 <ParamStddev> 0.1
<Softmax> <InputDim> $pdfs <OutputDim> $pdfs
PROTO
epoch=0
for rate in "${learn_rates[@]}"; do
  python3 "$recipe/shuffle.py" "$epoch" <dnn/frames.scp >dnn/shuffled.scp
  nnet-train-frmshuff --use-gpu=no --randomize=false --learn-rate="$rate" --minibatch-size=128 \
    scp:dnn/shuffled.scp ark:dnn/targets.ark "dnn/$epoch.nnet" "dnn/$((epoch + 1)).nnet"
  epoch=$((epoch + 1))
done

echo "6/7 Decoding graph and system folder"
compile-graph "${graph_scales[@]}" --read-disambig-syms=lang/disambig.int \
  tri/tree dnn/final.mdl lang/L_disambig.fst lang/G.fst dnn/HCLG.fst
rm -rf "$out/test/wav"
mkdir -p "$out/exp" "$out/graph/phones" "$out/lang"
cp "dnn/$epoch.nnet" "$out/exp/final.nnet"
cp dnn/final.feature_transform dnn/final.mdl dnn/ali_train_pdf.counts "$out/exp"
echo "${cmvn_opts[*]}" >"$out/exp/cmvn_opts"
fstconvert --fst_type=vector dnn/HCLG.fst "$out/graph/HCLG.fst"
cp lang/words.txt "$out/graph"
cp tri/tree lang/{L_disambig.fst,G.fst,disambig.int} "$out/lang"
cp lang/word_boundary.int "$out/graph/phones"
cp -RL corpus/test "$out"
cp corpus/exp/mfcc.conf "$out/exp"
awk '{ print $1, "wav/" $1 ".wav" }' "$out/test/utt2spk" >"$out/test/wav.scp"

echo "7/7 Test"
"$recipe/features.sh" "$out" data/test
apply-cmvn "${cmvn_opts[@]}" --utt2spk=ark:data/test/utt2spk scp:data/test/cmvn.scp scp:data/test/feats.scp ark:- |
  nnet-forward --no-softmax=true --feature-transform="$out/exp/final.feature_transform" \
    --class-frame-counts="$out/exp/ali_train_pdf.counts" "$out/exp/final.nnet" ark:- ark:- |
  latgen-faster-mapped --acoustic-scale=0.1 --beam=13 --lattice-beam=8 --max-active=7000 --min-active=200 \
    "$out/exp/final.mdl" "$out/graph/HCLG.fst" ark:- ark:decode/lat.ark
lattice-best-path --acoustic-scale=0.1 ark:decode/lat.ark ark,t:- |
  awk 'NR == FNR { word[$2] = $1; next } { for (i = 2; i <= NF; i++) $i = word[$i]; print }' \
    lang/words.txt - >decode/text
compute-wer --text --mode=strict ark:data/test/text ark:decode/text
