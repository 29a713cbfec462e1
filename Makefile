# Each target makes .venv and installs what it needs. ARGS go to pytest: make bench ARGS="-k tall"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-quick bench-report

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

test: .venv/installed-test
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

BENCH := $(BIN)/python -m pytest bench --benchmark-columns=median,min,max,rounds --benchmark-sort=name

bench: .venv/installed-bench
	$(BENCH) --benchmark-autosave $(ARGS)

bench-quick: .venv/installed-bench
	$(BENCH) --quick $(ARGS)

# Writes the last run of `make bench` into docs/.
bench-report: .venv/installed-bench
	$(BIN)/python -m bench.report

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
