#!/usr/bin/env bash
# Make corpus/train and corpus/test in the current folder, from Debian's packages or from $SOUNDS_ROOT.
set -euo pipefail
if [[ -z ${SOUNDS_ROOT:-} ]]; then
  for package in asterisk-core-sounds-en asterisk-core-sounds-en-wav; do
    rm -f "$package"_*.deb
    apt-get download "$package" >&2
    dpkg-deb -x "$package"_*.deb sounds
  done
fi
rm -rf corpus
python3 "$(dirname -- "$0")/prepare_data.py" "${SOUNDS_ROOT:-sounds}" corpus
