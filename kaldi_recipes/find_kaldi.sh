#!/bin/sh
# Print the root of the user's Kaldi, if there is one: $KALDI_ROOT if it is built, else the one on PATH.
decoder=latgen-faster-mapped
if [ -n "$KALDI_ROOT" ] && { [ -x "$KALDI_ROOT/src/bin/$decoder" ] || [ -x "$KALDI_ROOT/bin/$decoder" ]; }; then
  printf '%s\n' "$KALDI_ROOT"
elif found=$(command -v $decoder); then
  root=$(dirname "$(dirname "$(readlink -f "$found")")")
  printf '%s\n' "${root%/src}"
fi
