PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: serve install test lint bench

serve: install
	$(BIN)/rollserve serve $(MODEL) $(ARGS)

install: $(INSTALLED)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.compare --model $(MODEL) $(ARGS)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard rollserve/engine/runners/native/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
