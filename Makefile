PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install demo test lint constraints

install: .venv/.dev

demo: .venv/.core
	$(BIN)/python examples/demo/demo.py

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pin what is installed. torch's build (CPU or CUDA) and the libraries under it are left to the machine.
constraints: .venv/.dev
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)' | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.core
