PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install demo test test-slow test-cluster test-install test-xla soak models docs lint constraints

install: .venv/.dev

demo: .venv/.core
	$(BIN)/python examples/demo/demo.py

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

test-cluster: .venv/.dev
	$(BIN)/pytest tests/cluster

test-install: .venv/.dev
	$(BIN)/python tests/installs.py

# torch-xla 2.9 needs torch 2.9, the lowest that tunery supports.
test-xla: .venv-xla/.ready
	PJRT_DEVICE=CPU .venv-xla/bin/python -m pytest tests/devices/test_xla.py tests/test_laws.py tests/devices/distributed/test_same_gradient.py

soak: .venv/.dev
	$(BIN)/python tests/soak.py

models: .venv/.dev
	$(BIN)/python tests/survey.py $(NAMES)

docs: .venv/.core
	$(BIN)/python docs/generate.py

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

.venv-xla/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 torch_xla==2.9.0 pytest --editable .
	touch $@
