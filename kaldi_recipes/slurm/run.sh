#!/usr/bin/env bash
# Decode on Slurm, with servers on GPU nodes and decoders on CPU nodes.
# Run it in a recipe's folder, on a file system that the nodes share, after sourcing path.sh.
set -euo pipefail
[[ $# -ge 4 ]] || { echo "usage: $0 MODEL GRAPH DATA OUT [options of kaldi-bridge decode]" >&2; exit 2; }
model=$1 graph=$2 data=$3 out=$4
shift 4
: "${SERVERS:=2}" "${NJ:=32}" "${CMD:=utils/slurm.pl}" "${DEVICE:=cuda}" "${QUEUE_SECONDS:=3600}"
: "${SERVER_SBATCH:=--gres=gpu:1 --cpus-per-task=4}"
read -ra sbatch_options <<< "$SERVER_SBATCH"

mkdir -p -- "$out/log"
secrets=$(mktemp -d "$(realpath -- "$out")/servers.XXXXXX")
ids=()
trap '[[ ${#ids[@]} == 0 ]] || scancel "${ids[@]}"; rm -rf -- "$secrets"' EXIT
openssl rand -hex 32 > "$secrets/token"
for n in $(seq "$SERVERS"); do
  id=$(sbatch --parsable --job-name=kaldi-bridge --output="$out/log/server.$n.log" "${sbatch_options[@]}" \
    "$(dirname -- "$0")/server.sh" "$secrets" "$n" "$model" --device "$DEVICE")
  ids+=("${id%%;*}")
done

# A server's file gets its address once it is serving.
for n in $(seq "$SERVERS"); do
  until [[ -s $secrets/$n.address ]]; do
    if [[ -z $(squeue --noheader --jobs="${ids[n - 1]}") || $SECONDS -gt $QUEUE_SECONDS ]]; then
      echo "$0: server $n did not start; see $out/log/server.$n.log" >&2
      exit 1
    fi
    sleep 1
  done
done
cat "$secrets"/*.pem > "$secrets/trusted"
addresses=$(cut -d= -f2 "$secrets"/*.address | paste -sd,)

kaldi-bridge decode --model "$model" --graph "$graph" --data "$data" --out "$out" --nj "$NJ" --cmd "$CMD" \
  --server "$addresses" --tls-ca "$secrets/trusted" --token-file "$secrets/token" "$@"
