#!/bin/sh
# Each of Kaldi's program names in shims/ is a link to this. It runs the command of that name.
KALDI_BRIDGE_SHIM=1 exec "${KALDI_BRIDGE_PYTHON:?is set by kaldi-bridge env}" -P -m bridge "${0##*/}" "$@"
