# The one setting: a built Kaldi source tree, or an install prefix with Kaldi's programs in bin/.
# Set it here, in the environment, or as `make KALDI_PATH=...`. Left empty, it becomes $KALDI_ROOT if
# that is built, else the Kaldi on PATH, else .kaldi in this checkout, which `make kaldi` fills.
KALDI_PATH ?=

KALDI_RECIPES := $(dir $(lastword $(MAKEFILE_LIST)))
OWN_KALDI := $(abspath $(KALDI_RECIPES)../.kaldi)
TYPED_KALDI := '$(subst ','\'',$(value KALDI_PATH))'
override KALDI_PATH := $(or $(shell bash $(KALDI_RECIPES)find_kaldi.sh $(TYPED_KALDI)),$(OWN_KALDI))
export KALDI_PATH
