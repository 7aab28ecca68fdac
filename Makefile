PYTHON ?= python3.11
BIN := .venv/bin
# A job waits for a busy cluster without limit, so a test that hangs must be ended. The longest takes 6 minutes.
PYTEST := $(BIN)/pytest --timeout 900

.PHONY: setup demo test test-slow test-all gpu-check docs lint release-check

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[hub,dev]'
	touch $@

demo: setup
	$(BIN)/scorepipe demo

test: setup
	OMP_NUM_THREADS=1 $(PYTEST) -m 'not slow' --numprocesses 2 --dist loadfile

# One at a time, since each keeps two cores busy with Ray's processes.
test-slow: setup
	$(PYTEST) -m slow

test-all: test test-slow

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu

docs: setup
	$(BIN)/mkdocs build --strict --quiet

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ISOLATE is a command to run each demo under, such as one that takes its network away.
release-check: setup
	PYTHON=$(PYTHON) ISOLATE='$(ISOLATE)' bash scripts/release-check.sh
