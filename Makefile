# Needs only make and Python 3.11 or newer. PYTHON picks the interpreter; ARGS adds flags.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: up faults test install lint

up: .venv/worker.installed
	@exec $(BIN)/gpupool up $(ARGS)

# torch's idle threads would otherwise spin on the cores that the other tests need.
# The tests start hundreds of processes, and without bytecode each would compile the package again.
test: install
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

faults: install
	$(BIN)/python -m tests.faults $(ARGS)

install: .venv/all.installed

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# The CPU kernels are compiled on first load. ziglang is 400 MB, so it comes only where there is no compiler.
.venv/worker.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[worker]' $(if $(shell command -v cc || command -v gcc || command -v clang),,ziglang)
	@touch $@

.venv/all.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) '.[all,dev]'
	@touch $@ .venv/worker.installed
