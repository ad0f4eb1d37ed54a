# Every target sets up what it needs in .venv, MPI included.
PYTHON ?= python3
BIN := .venv/bin
# Few of the installed modules are ever imported, so those are compiled on first use, and kept.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu experiments

demo: .venv/.mpi
	$(BIN)/es train digits --workers 2 --seconds 30

test: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/* tests/programs/*.sh

# This one installs nothing, since .venv has a CPU build and a GPU host may have no network. It takes the torch of PYTHON.
GPU_FIGURES ?= runs/gpu
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no CUDA device')"
	mkdir -p $(GPU_FIGURES)
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest --quiet -m gpu tests/test_devices.py tests/test_compile*.py $(wildcard tests/*_gpu.py)
	$(PYTHON) -m experiments.throughput.compiled --device cuda --rounds 5 --profile --out $(GPU_FIGURES)

# Only installs: docs/results.md has the command for each experiment.
experiments: .venv/.dev
	$(INSTALL) --requirement experiments/requirements.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.mpi: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[mpi]'
	touch $@

# MPICH gets a folder of its own, because its wheel and Open MPI's both have a bin/mpirun.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --ignore-installed --prefix .venv/mpich mpich
	touch $@ .venv/.mpi
