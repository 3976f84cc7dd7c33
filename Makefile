PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The launcher starts its helpers by name.
export PATH := $(BIN):$(PATH)

.PHONY: setup demo test lint bench lock

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/python" -m pip install --quiet -r requirements.lock
	"$(BIN)/python" -m pip install --quiet --no-deps --editable .
	touch $@

$(VENV)/.peers: $(VENV)/.installed
	"$(BIN)/python" -m pip install --quiet -c requirements.lock --editable ".[bench]"
	touch $@

demo: setup
	"$(BIN)/mpirun" -n 2 "$(BIN)/python" examples/mpi_fit.py

test: setup
	"$(BIN)/python" -m pytest

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: $(VENV)/.peers
	"$(BIN)/python" -m benchmarks $(ONLY)

lock: setup
	"$(BIN)/python" -m pip install --quiet uv
	"$(BIN)/uv" pip compile pyproject.toml --extra mpich --extra dev --universal \
		--python-version 3.11 --no-annotate --custom-compile-command "make lock" -o requirements.lock
