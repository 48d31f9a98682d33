PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt

.PHONY: serve test test-cluster lint

serve: .venv/.serve
	$(BIN)/lorakeet serve --preload weights/examples $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

test-cluster: .venv/.cluster .venv/seaweedfs/bin/weed
	$(BIN)/pytest tests/cluster $(ARGS)

lint: .venv/.cluster
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

# labml-nn's GPT-2 needs only torch, but the package asks for torchtext, which no longer installs beside it.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps labml-nn
	touch $@ .venv/.serve

.venv/.cluster: .venv/.dev
	$(INSTALL) --editable '.[cluster-dev]'
	touch $@

.venv/seaweedfs/bin/weed: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/seaweedfs --channel conda-forge seaweedfs
