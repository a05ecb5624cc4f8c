PYTHON ?= python3
VENV := .venv
PINS := constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint $(PINS)
PYTEST := $(BIN)/pytest
# Many tests mostly wait for a time-out, so this pays even on two cores.
PARALLEL := --numprocesses 3 --dist worksteal

.PHONY: demo test test-quick test-all test-gpu test-newest pins lint bench stress fuzz pictures system-packages

demo: $(VENV)/demo.done  ## A real two-node job on this machine, under the screen
	$(BIN)/rankdeck demo

test: $(VENV)/dev.done system-packages  ## The tests; those on test hosts need root
	$(PYTEST) $(PARALLEL) -m "not slow"

test-quick: $(VENV)/quick.done  ## The short tests, which need neither torch nor root
	HYPOTHESIS_PROFILE=quick $(PYTEST) $(PARALLEL) --quick

test-all: $(VENV)/dev.done system-packages  ## Also the slow ones
	$(PYTEST) $(PARALLEL)

test-gpu: $(VENV)/dev.done  ## Needs an NVIDIA GPU, and 15 GB of temporary space; skips without a GPU
	@if command -v nvidia-smi > /dev/null; then $(PIP) liger-kernel; fi
	$(PYTEST) tests/gpu -o python_files='gpu_*.py'

test-newest:  ## `make test` in a new environment, with the newest release of everything but torch
	rm -rf build/newest && mkdir -p build
	grep '^torch==' constraints.txt > build/torch.txt
	$(MAKE) test VENV=build/newest PINS=build/torch.txt

pins:  ## Pin the versions that `make test-newest` has just tried
	sed -i '/^torch==/q' constraints.txt
	build/newest/bin/pip freeze --exclude-editable --exclude torch | sed 's/$$/; python_version >= "3.11"/' >> constraints.txt

lint: $(VENV)/dev.done build/mypy/rankdeck  ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/mypy $(BIN)/lint-imports --no-logo

bench: $(VENV)/dev.done system-packages  ## Every benchmark beside its baseline; ONLY="launch sync" picks some
	$(BIN)/python -m tests.benchmarks $(ONLY)

stress: $(VENV)/dev.done system-packages  ## Hundreds of runs under faults
	$(PYTEST) tests/stress -o python_files='stress_*.py'

fuzz: $(VENV)/dev.done  ## The property tests, long and unseeded
	HYPOTHESIS_PROFILE=fuzz $(PYTEST) $(PARALLEL) -m hypothesis --timeout 3600

pictures: $(VENV)/dev.done system-packages  ## The pictures in docs/images, from the real screen
	$(BIN)/python -m scripts.screenshots

system-packages:
	@sh scripts/system_packages.sh

$(BIN)/pip:
	@$(PYTHON) -m ensurepip --version >/dev/null 2>&1 || sh scripts/system_packages.sh python3-venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.done: pyproject.toml runner/rank/tunnel.c $(PINS) | $(BIN)/pip
	$(PIP) --editable . torch numpy
	@touch $@

$(VENV)/quick.done: pyproject.toml runner/rank/tunnel.c $(PINS) | $(BIN)/pip
	$(PIP) --editable '.[test]'
	@touch $@

$(VENV)/dev.done: pyproject.toml runner/rank/tunnel.c $(PINS) | $(BIN)/pip
	$(PIP) --editable '.[train,quant,test,dev]'
	@touch $@

# mypy finds packages by their folders' names.
build/mypy/rankdeck:
	mkdir -p build/mypy
	ln -sfn ../.. $@
