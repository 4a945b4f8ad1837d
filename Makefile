PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt

.PHONY: demo install test lint bench

demo: .venv/.core ## Train two agents to forage together
	$(BIN)/shoal train

install: .venv/.all ## Install shoal with every extra

test: lint ## Lint, check types, and run the tests
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.all ## Time the workloads; ONLY="a b" picks some
	$(BIN)/python benchmarks/speed.py $(ONLY)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[all,dev]'
	touch $@ .venv/.core
