PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-published test-faults gpu-check

demo: .venv/installed
	$(BIN)/maekit demo --out runs/demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not published"

test-published: .venv/installed-dev
	$(BIN)/pytest -q -m published

test-faults: .venv/installed-dev
	MAEKIT_TEST_KILLS=50 $(BIN)/pytest -q -s tests/test_faults.py -k random_kills

gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/installed
