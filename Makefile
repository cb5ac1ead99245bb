PYTHON ?= python3
BIN := .venv/bin
ARGS ?= --defense solid --attack sem
# The release that the tests and the documented figures use. The package itself takes any from this one on.
TORCH ?= torch==2.13.0

.PHONY: run test lint install generated

run: .venv/running
	$(BIN)/bench run $(ARGS)

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: .venv/installed
	$(BIN)/python -m bench.workflows.catalogue
	$(BIN)/python docs/generate.py

install: .venv/installed

.venv/running: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed: .venv/running
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
