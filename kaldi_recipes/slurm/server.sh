#!/usr/bin/env bash
# One server, as a Slurm job, with a certificate of its own: server.sh SECRETS_DIR NUMBER MODEL [options of serve]
set -euo pipefail
secrets=$1 name=$1/$2
shift 2
host=${SERVER_HOST:-$(hostname)}
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "/CN=job-$SLURM_JOB_ID" \
  -addext "subjectAltName=DNS:$host" -keyout "$name.key" -out "$name.pem"
exec kaldi-bridge serve "$@" --listen "$host:0" --tls-cert "$name.pem" --tls-key "$name.key" \
  --token-file "$secrets/token" > "$name.address"
