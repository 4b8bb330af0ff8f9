# Source this to put the programs of the Kaldi that $KALDI_PATH names on PATH, as a recipe's path.sh does.
for kaldi_folder in "$KALDI_PATH"/tools/openfst/bin "$KALDI_PATH"/src/*bin "$KALDI_PATH"/bin; do
  if [ -n "$KALDI_PATH" ] && [ -d "$kaldi_folder" ]; then PATH=$kaldi_folder:$PATH; fi
done
export PATH LC_ALL=C
