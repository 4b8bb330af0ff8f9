#!/bin/sh
# Print the root of the user's Kaldi, if there is one: $KALDI_ROOT if it is built, else the one on PATH.
# The program looked for is one that `kaldi-bridge env` does not stand in for.
program=copy-transition-model
if [ -n "$KALDI_ROOT" ] && { [ -x "$KALDI_ROOT/src/bin/$program" ] || [ -x "$KALDI_ROOT/bin/$program" ]; }; then
  printf '%s\n' "$KALDI_ROOT"
elif found=$(command -v $program); then
  root=$(dirname "$(dirname "$(readlink -f "$found")")")
  printf '%s\n' "${root%/src}"
fi
