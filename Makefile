PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --no-compile --constraint constraints.txt
INSTALL_FILES := setup.cfg setup.py pyproject.toml constraints.txt
WORKERS ?= 2
# The tests start hundreds of processes, each of which would compile all of Stepwell again.
unexport PYTHONDONTWRITEBYTECODE
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: demo bench test test-all test-gpu test-oldest test-newest test-libraries lint format

## Trains on the digits. Interrupt it and run it again, and it continues.
demo: .venv/.has-examples
	$(BIN)/python examples/digits.py

## Measures Stepwell against its speed and memory targets. ARGS picks rows, as in: make bench ARGS="tiny validation"
bench: .venv/.has-bench
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/bench.py $(ARGS)

## Runs the tests. ARGS goes to pytest, as in: make test ARGS="-k precision"
test: .venv/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m "not slow" $(ARGS)

## Runs the slow tests too.
test-all: .venv/.has-all
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

## Runs the checks that need a GPU, and measures a step on it. It installs nothing, and fails without a GPU.
test-gpu: export PYTHONPATH := $(CURDIR)/runtime:$(CURDIR)/plugins
test-gpu: export CUBLAS_WORKSPACE_CONFIG := :4096:8
test-gpu:
	$(GPU_PYTHON) -m pytest --require-gpu -m gpu -ra $(shell grep -rlE --include='test_*.py' 'mark\.gpu|on_each_device' tests) $(ARGS)
	$(GPU_PYTHON) benchmarks/bench.py gpu

## Runs the quick tests on the oldest and on the newest torch, each in an environment of its own.
## For the oldest Python too: make test-oldest PYTHON=python3.10
test-oldest: TORCH := torch==2.6.*
test-newest: TORCH := torch
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --disable-pip-version-check --upgrade "$(TORCH)" --editable ".[dev]"
	OMP_NUM_THREADS=1 .venv/$*/bin/python -m pytest -n $(WORKERS) --dist worksteal -m "not slow" $(ARGS)

## Runs libraries that are built on Lightning under `stepwell run`. Their pins get an environment of their own.
test-libraries: .venv/libraries/.complete
	OMP_NUM_THREADS=1 .venv/libraries/bin/python -m pytest tests/lightning/libraries $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=runtime:plugins $(BIN)/lint-imports

format: .venv/.has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo doesn't wait for the development tools.
.venv/.has-examples .venv/.has-bench .venv/.has-dev .venv/.has-all: .venv/.has-%: $(INSTALL_FILES) | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@

.venv/libraries/.complete: tests/lightning/libraries/requirements.txt $(INSTALL_FILES) | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --constraint constraints.txt --requirement $< --editable .
	touch $@
