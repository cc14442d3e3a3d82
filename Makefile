PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Drivers older than 580 need CUDA=cuda12.
CUDA ?= cuda13

.PHONY: run test lint generated

run: $(VENV)/installed
	$(BIN)/opgen build
	PYTHONPATH=build $(BIN)/python examples/quickstart.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The files in this repository that are made from the bundled specs.
generated: $(VENV)/installed
	$(BIN)/python scripts/regenerate.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(CUDA),dev]"
	touch $@
