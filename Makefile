PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check

demo: .venv/plain
	@$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest

check: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

.venv/plain: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev: .venv/plain
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
