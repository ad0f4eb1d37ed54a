# Every target sets up what it needs in .venv, MPI included.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python
INSTALL := $(UV) $(TORCH)
# Few of the installed modules are ever imported, so those are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test test-all torches lint docs gpu speed experiments

demo: $(VENV)/.mpi
	$(BIN)/es train digits --workers 2 --seconds 30

dev: $(VENV)/.dev

# Three runners keep two cores busy, as many tests wait for processes.
PYTEST := $(BIN)/pytest --quiet --numprocesses 3 --dist loadgroup

# It leaves out a few slow tests, most of them a second form of one that it runs.
test: $(VENV)/.dev
	$(PYTEST) @tests/slow.txt

test-all: $(VENV)/.dev
	$(PYTEST)

# The tests on each supported torch, each in an environment of its own.
torches:
	for version in 2.11.0 2.13.0 2.14.1; do $(MAKE) test-all VENV=.venv/torch-$$version TORCH=torch==$$version || exit; done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/* tests/programs/*.sh

# The manual and the API reference as a site, in build/site. Any warning fails the build, such as one for a broken link.
docs: $(VENV)/.dev
	rm -rf build/site build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site
	cp build/site/README.html build/site/index.html

# This one installs nothing, since .venv has a CPU build and a GPU host may have no network. It takes the torch of PYTHON.
gpu:
	$(PYTHON) -m experiments.speed.gpu $(ARGS)

# Times every feature, and writes the table in docs/results/speed.md.
speed: experiments
	$(BIN)/python -m experiments.speed $(ARGS)

# Only installs: docs/results.md says how to run the experiments.
experiments: $(VENV)/.dev
	$(INSTALL) --requirement experiments/requirements.txt

# pip takes torch, so that its settings can choose the build. uv installs the rest, several times as fast.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps $(TORCH) uv

$(VENV)/.mpi: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[mpi]'
	touch $@

# MPICH gets a folder of its own, because its wheel and Open MPI's both have a bin/mpirun.
$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	$(UV) --prefix $(VENV)/mpich mpich
	touch $@ $(VENV)/.mpi
