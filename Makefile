PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
KERNEL_TESTS := tests/kernels tests/linalg $(addprefix tests/fitting/test_,numbers.py inference.py gradient.py)
FAST_TESTS := tests/linalg tests/options tests/compute tests/data tests/test_estimator.py tests/model/test_prediction.py \
	$(addprefix tests/kernels/test_,expansion.py update_rules.py sampling.py) \
	$(addprefix tests/fitting/test_,inference.py levels.py) $(addprefix tests/workspace/test_,plan.py order.py upgrade.py)
SERVER_TESTS := tests/end_to_end/test_deployments.py tests/end_to_end/test_cluster.py
DOC_TESTS := tests/end_to_end/test_docs.py

.PHONY: install demo test test-docs test-fast test-servers test-commands lint test-bounds test-fuzz test-installs test-crashes bench bench-replay bench-threads constraints

install: $(VENV)/.installed

demo: install
	$(BIN)/lrpipe demo

# Many tests start the command, which would otherwise compile itself each time if PYTHONDONTWRITEBYTECODE is set.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q lrpipe flows
	$(BIN)/pytest --quiet --numprocesses 2 $(addprefix --ignore=,$(SERVER_TESTS) $(DOC_TESTS))

test-docs: $(VENV)/.dev
	$(BIN)/python -m compileall -q lrpipe flows
	$(BIN)/pytest --quiet --numprocesses 2 $(DOC_TESTS)

test-servers: $(VENV)/.dev
	$(BIN)/python -m compileall -q lrpipe flows
	$(BIN)/pytest --quiet --numprocesses 2 $(SERVER_TESTS)

test-fast: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 $(FAST_TESTS)

test-commands: $(VENV)/.dev
	$(BIN)/python -m compileall -q lrpipe flows
	LRPIPE_INSTALLED=1 $(BIN)/pytest --quiet --numprocesses 2 $$(grep -rlE '\bcommand(_json)?\(' tests --include 'test_*.py')

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# numba's cache does not record whether a kernel checks its indices, so this run has a cache of its own.
test-bounds: $(VENV)/.dev
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
		NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR="$$cache" $(BIN)/pytest --quiet $(KERNEL_TESTS)

# Installs a wheel and a git URL into new environments, for each Python in PYTHONS, and runs the demo there.
test-installs: $(VENV)/.dev
	LRPIPE_PYTHONS="$(or $(PYTHONS),$(PYTHON))" $(BIN)/pytest --quiet --numprocesses 2 tests/end_to_end/test_installs.py

test-fuzz: $(VENV)/.dev
	LRPIPE_FUZZ=$(or $(SEEDS),1000) $(BIN)/pytest --quiet --numprocesses 2 tests/readers/test_fuzz.py tests/design/test_properties.py tests/workspace/test_sequences.py

test-crashes: $(VENV)/.dev
	LRPIPE_CRASHES=50 $(BIN)/pytest --quiet --numprocesses 2 tests/end_to_end/test_crashes.py

# JOBS names some of the benchmarks; by default all run.
bench: $(VENV)/.dev .venv-peers/.installed
	$(BIN)/python -m compileall -q lrpipe flows benchmarks
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/run.py $(JOBS)

bench-replay: $(VENV)/.dev
	$(BIN)/python benchmarks/replay.py

bench-threads: install
	$(BIN)/python -m compileall -q lrpipe flows benchmarks
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/scaling.py $(or $(LRPIPE_BENCH_FOLDER),benchmarks)

constraints: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[demo]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.installed

.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	touch $@
