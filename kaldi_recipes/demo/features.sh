#!/usr/bin/env bash
# Make a Kaldi data folder from the recordings in SYSTEM_DIR/test (or SYSTEM_DIR/SET).
set -euo pipefail
[[ $# == [23] ]] || { echo "usage: $0 SYSTEM_DIR DATA_DIR [SET]" >&2; exit 2; }
system=$(realpath -- "$1")
set_dir=$system/${3:-test}
mkdir -p -- "$2"
data=$(realpath -- "$2")

cp "$set_dir/text" "$set_dir/utt2spk" "$data"
while read -r key _; do echo "$key $set_dir/wav/$key.wav"; done <"$data/utt2spk" >"$data/wav.scp"
awk '{ keys[$2] = keys[$2] " " $1 } END { for (speaker in keys) print speaker keys[speaker] }' \
  "$data/utt2spk" | LC_ALL=C sort >"$data/spk2utt"
compute-mfcc-feats --config="$system/exp/mfcc.conf" "scp:$data/wav.scp" "ark,scp:$data/feats.ark,$data/feats.scp"
compute-cmvn-stats --spk2utt="ark:$data/spk2utt" "scp:$data/feats.scp" "ark,scp:$data/cmvn.ark,$data/cmvn.scp"
