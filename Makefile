PYTHON ?= $(shell command -v python$(shell cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test bench gpu

demo: .venv/.base
	$(BIN)/boxwright demo

test: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

bench: .venv/.extras
	$(BIN)/python -m benchmarks

gpu: .venv/.extras
	$(BIN)/python -m benchmarks.gpu $(PARTS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.extras: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev,bench,export,view]'
	touch $@ .venv/.base
