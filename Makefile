# `make help` lists the targets. From a recipe's folder, use `make -f path/to/this/Makefile decode ...`.
ROOT := $(patsubst %/,%,$(dir $(lastword $(MAKEFILE_LIST))))
include $(ROOT)/kaldi_recipes/kaldi_vars.mk

SHELL := bash
PYTHON ?= python3
BIN := $(ROOT)/.venv/bin
INSTALLED := $(ROOT)/.venv/installed
DEMO := $(ROOT)/kaldi_recipes/demo
WITH_KALDI := . $(ROOT)/kaldi_recipes/path.sh &&

# Users' values reach the shell through the environment only, so quotes and spaces stay text.
$(foreach name,MODEL GRAPH DATA OUT NJ CMD IVECTORS DEVICE RECIPE SYSTEM COMPOSED,$(eval override $(name) := $$(value $(name))))
export MODEL GRAPH DATA OUT NJ CMD IVECTORS DEVICE RECIPE SYSTEM COMPOSED SUITES

.PHONY: help install kaldi demo demo-system hybrid wav2vec2 decode test test-checked lint bench protos check-protos lock

help: ## list these targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1|/p' $(ROOT)/Makefile | awk -F'|' '{ printf "  %-13s %s\n", $$1, $$2 }'

install: $(INSTALLED) ## make .venv, with kaldi-bridge and the development tools

$(INSTALLED): $(ROOT)/pyproject.toml $(ROOT)/requirements.lock
	$(PYTHON) -m venv $(ROOT)/.venv
	$(BIN)/python -m pip install --quiet --constraint $(ROOT)/requirements.lock --editable '$(ROOT)[dev]'
	@touch $@

kaldi: $(if $(subst $(OWN_KALDI),,$(KALDI_PATH)),,$(ROOT)/.kaldi/installed) ## install Kaldi here, unless you have one

$(ROOT)/.kaldi/installed: | $(INSTALLED)
	$(BIN)/kaldi-bridge install-kaldi $(ROOT)/.kaldi
	@touch $@

demo: install kaldi ## transcribe recorded speech; then decode it through the server, and print the WER
	$(BIN)/kaldi-bridge transcribe --model $(DEMO)/system/exp --graph $(DEMO)/system/graph \
	  $(DEMO)/system/test/wav/call-fwd-no-ans.wav --format srt
	$(BIN)/kaldi-bridge decode --model $(DEMO)/system/exp --graph $(DEMO)/system/graph \
	  --data $(DEMO)/system/test --out $(ROOT)/build/demo/decode > /dev/null
	@cat $(ROOT)/build/demo/decode/{text,wer}

demo-system: kaldi ## train the demo's system again
	$(WITH_KALDI) bash $(DEMO)/run.sh $(ROOT)/build/demo-recipe $(DEMO)/system

$(ROOT)/.venv/torch: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint $(ROOT)/requirements.lock --editable '$(ROOT)[$(@F)]'
	@touch $@

hybrid: $(ROOT)/.venv/torch kaldi ## RECIPE= [OUT=]: train a PyTorch model on a Kaldi recipe, export it and decode
	@$(WITH_KALDI) $(BIN)/python $(ROOT)/kaldi_recipes/hybrid/run.py "$${RECIPE:?is required}" "$${OUT:-$(ROOT)/build/hybrid}"

wav2vec2: $(ROOT)/.venv/torch kaldi ## [OUT=]: export wav2vec2, build a CTC graph and decode recorded speech
	@PATH=$$(cd $(BIN) && pwd):$$PATH bash $(ROOT)/kaldi_recipes/wav2vec2/run.sh "$${OUT:-$(ROOT)/build/wav2vec2}"

decode: install kaldi ## MODEL= DATA= OUT= [GRAPH= NJ= CMD= IVECTORS= DEVICE=]
	@$(BIN)/kaldi-bridge decode --model="$${MODEL:?is required}" $${GRAPH:+--graph="$$GRAPH"} \
	  --data="$${DATA:?is required}" --out="$${OUT:?is required}" $${NJ:+--nj="$$NJ"} $${CMD:+--cmd="$$CMD"} \
	  $${IVECTORS:+--ivectors="$$IVECTORS"} $${DEVICE:+--device="$$DEVICE"}

test: install kaldi ## run the tests, against Kaldi's programs
	cd $(ROOT) && .venv/bin/python -m pytest --numprocesses=auto --maxprocesses=8

test-checked: install kaldi ## run the tests of the compiled loops, with every index checked
	cd $(ROOT) && KALDI_BRIDGE_CHECKED=1 .venv/bin/python -m pytest --numprocesses=auto --maxprocesses=8 \
	  tests/search tests/lm tests/scoring tests/features/test_front_end.py tests/test_fuzz_findings.py \
	  -k 'not (test_breton or test_speech or widest_beams)'  # their time is mostly Kaldi's

lint: install ## ruff, strict mypy and the import order
	cd $(ROOT) && .venv/bin/ruff check && .venv/bin/ruff format --check
	cd $(ROOT) && .venv/bin/mypy && .venv/bin/lint-imports

bench: install kaldi ## measure speed and memory beside Kaldi and Vosk [SUITES=all SYSTEM= COMPOSED= DEVICE=]
	PYTHONPATH=$(ROOT) $(BIN)/python -P -m benchmarks $${SYSTEM:+--system="$$SYSTEM"} \
	  $${COMPOSED:+--composed="$$COMPOSED"} $${DEVICE:+--device="$$DEVICE"} $$SUITES

STUBS := bridge/rpc/generated
protos: install ## regenerate the gRPC stubs
	cd $(ROOT) && PATH=.venv/bin:$$PATH .venv/bin/python -m grpc_tools.protoc -Iprotos \
	  --{python,grpc_python,mypy,mypy_grpc}_out=$(STUBS) kaldi_bridge.proto
	cd $(ROOT) && sed -i 's/^import kaldi_bridge_pb2/from . &/' $(STUBS)/*_grpc.py{,i}

check-protos: install ## fail if the stubs are stale
	rm -rf $(ROOT)/build/stubs && mkdir -p $(ROOT)/build/stubs
	$(MAKE) -C $(ROOT) protos STUBS=build/stubs
	diff -r -x '__*' $(ROOT)/build/stubs $(ROOT)/$(STUBS)

lock: ## pin every dependency's newest version in requirements.lock (needs uv)
	cd $(ROOT) && uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
	  --extra dev pyproject.toml --output-file requirements.lock
