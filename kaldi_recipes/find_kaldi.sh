#!/bin/bash
# Print the root of the user's Kaldi, if there is one: the argument, which is KALDI_PATH as it was typed;
# else $KALDI_ROOT if it is built; else the one on PATH.
read -r typed <<< "$1"
if [[ $typed =~ ^\"(.*)\"$ || $typed =~ ^\'(.*)\'$ ]]; then typed=${BASH_REMATCH[1]}; fi
if [[ $typed =~ ^(~|\$HOME|\$\(HOME\)|\$\{HOME\})(/.*)?$ ]]; then typed=$HOME${BASH_REMATCH[2]}; fi
# The program looked for is one that `kaldi-bridge env` does not stand in for.
program=copy-transition-model
if [[ $typed ]]; then
  printf '%s\n' "$typed"
elif [[ $KALDI_ROOT && (-x $KALDI_ROOT/src/bin/$program || -x $KALDI_ROOT/bin/$program) ]]; then
  printf '%s\n' "$KALDI_ROOT"
elif found=$(command -v $program); then
  root=$(dirname "$(dirname "$(readlink -f "$found")")")
  printf '%s\n' "${root%/src}"
fi
