# Each target makes .venv and installs what it needs. ARGS go to pytest: make bench ARGS="-k tall"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-avx2 bench-quick bench-report

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

# A file stays on one worker, so that its clusters, fits and kernels are made once. Idle BLAS and
# OpenMP threads sleep, since spinning would take the other workers' cores. Many tests start a
# process, which takes four times as long if its imports have no bytecode.
test: .venv/installed-test
	OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
	$(BIN)/python -m pytest -n auto --dist loadfile $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

BENCH := $(BIN)/python -m pytest bench --benchmark-columns=median,min,max,rounds --benchmark-sort=name

bench: .venv/installed-bench
	$(BENCH) --benchmark-autosave $(ARGS)

# On a host with AVX-512, holds our kernels, OpenBLAS, MKL, NumPy and XLA to AVX2. Numba needs both
# variables: given only a name, it goes on using the host's instructions.
AVX2 := NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma OPENBLAS_CORETYPE=Haswell \
	MKL_ENABLE_INSTRUCTIONS=AVX2 NPY_ENABLE_CPU_FEATURES=X86_V3 XLA_FLAGS=--xla_cpu_max_isa=AVX2

bench-avx2: .venv/installed-bench
	$(AVX2) $(BENCH) --benchmark-autosave $(ARGS)

bench-quick: .venv/installed-bench
	$(BENCH) --quick $(ARGS)

# Writes the last run of `make bench` into docs/.
bench-report: .venv/installed-bench
	$(BIN)/python -m bench.report

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@
