ifeq ($(OS),Windows_NT)
$(error Windows is not supported. Clone the repository inside WSL 2, and run make there)
endif

PYTHON ?= python3
BIN := .venv/bin
ARGS ?= --defense solid --attack sem
# The release that the tests and the documented figures use. PyPI's build of it needs a driver for CUDA 13.
# For CUDA 12, give TORCH=torch==2.10.0 once: .venv/torch remembers it.
TORCH ?= $(or $(shell cat .venv/torch 2>/dev/null),torch==2.13.0)

.PHONY: run test lint install generated always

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
	$(BIN)/python -m tools.docs

install: .venv/installed

.venv/running: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

ifneq ($(origin TORCH),file)
# The file changes only when the choice does, and torch is then installed again.
.venv/running: .venv/torch
.venv/torch: always
	@mkdir -p .venv
	@echo '$(TORCH)' | cmp -s - $@ || echo '$(TORCH)' > $@
endif

.venv/installed: .venv/running
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
