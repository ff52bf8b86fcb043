PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-live test-install test-lowest check docs bench rivals

demo: .venv/demo
	@$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest

test-live: .venv/dev
	.ci/live

test-install:
	.ci/install $(PYTHON)

test-lowest:
	.ci/lowest

check: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/docs
	$(BIN)/mkdocs build

# ONLY names some of the modules in benchmarks/, as in `make bench ONLY="graph agent"`.
# The rivals take minutes and need their own environment, so they run alone: `ONLY=rivals`.
ifeq ($(ONLY),rivals)
bench: rivals
else
bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.run $(ONLY)
endif

rivals: .venv-rivals/ready
	.venv-rivals/bin/python -m benchmarks.rivals

.venv/plain: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/demo: .venv/plain
	$(BIN)/pip install --quiet --editable '.[code]'
	@touch $@

.venv/dev: .venv/plain
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

.venv/docs: .venv/plain
	$(BIN)/pip install --quiet --editable '.[docs]'
	@touch $@

.venv-bench/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[dev]' --requirement benchmarks/requirements.txt
	@touch $@

.venv-rivals/ready: pyproject.toml benchmarks/rivals/requirements.txt
	$(PYTHON) -m venv .venv-rivals
	.venv-rivals/bin/pip install --quiet --editable '.[cli]' --requirement benchmarks/rivals/requirements.txt
	@touch $@
