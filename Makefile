PYTHON ?= python3.11
BIN := .venv/bin

.PHONY: setup demo test test-all gpu-check lint release-check

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[hub,dev]'
	touch $@

demo: setup
	$(BIN)/scorepipe demo

test: setup
	$(BIN)/pytest -m 'not slow'

test-all: setup
	$(BIN)/pytest

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ISOLATE is a command to run each demo under, such as one that takes its network away.
release-check: setup
	PYTHON=$(PYTHON) ISOLATE='$(ISOLATE)' bash scripts/release-check.sh
