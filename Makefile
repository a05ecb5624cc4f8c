PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest
# Many tests mostly wait for a time-out, so this pays even on two cores.
PARALLEL := --numprocesses 3 --dist worksteal

.PHONY: demo test test-all lint bench stress fuzz pictures system-packages

demo: .venv/demo.done  ## A real two-node job on this machine, under the screen
	$(BIN)/rankdeck demo

test: .venv/dev.done system-packages  ## The tests; those on test hosts need root
	$(PYTEST) $(PARALLEL) -m "not slow"

test-all: .venv/dev.done system-packages  ## Also the slow ones
	$(PYTEST) $(PARALLEL)

lint: .venv/dev.done build/mypy/rankdeck  ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) --quiet tests/test_imports.py

bench: .venv/dev.done system-packages  ## Every benchmark beside its baseline; ONLY="launch sync" picks some
	$(BIN)/python -m tests.benchmarks $(ONLY)

stress: .venv/dev.done system-packages  ## Hundreds of runs under faults
	$(PYTEST) tests/stress -o python_files='stress_*.py'

fuzz: .venv/dev.done  ## The property tests, long and unseeded
	HYPOTHESIS_PROFILE=fuzz $(PYTEST) -m hypothesis --timeout 3600

pictures: .venv/dev.done system-packages  ## The pictures in docs/images, from the real screen
	$(BIN)/python -m scripts.screenshots

system-packages:
	@sh scripts/system_packages.sh

$(BIN)/pip:
	@$(PYTHON) -m ensurepip --version >/dev/null 2>&1 || sh scripts/system_packages.sh python3-venv
	$(PYTHON) -m venv .venv

.venv/demo.done: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable . torch numpy
	@touch $@

.venv/dev.done: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[train,quant,dev]'
	@touch $@

# mypy finds packages by their folders' names.
build/mypy/rankdeck:
	mkdir -p build/mypy
	ln -sfn ../.. $@
