PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile -c constraints.txt
UV_PIP := $(BIN)/uv pip install --quiet --python
WORKERS ?= -n auto --maxprocesses 4 --dist loadfile
# The tests that lean on PyTorch's internals, on the command line or on a reader of files.
VERSION_TESTS ?= tests/adapters tests/auditing/test_history.py tests/graph/bounds/test_proof.py tests/graph/test_tracing.py \
	tests/nn/test_faster.py tests/nn/kernels/test_operators.py tests/cli/test_app.py tests/cli/test_status.py \
	tests/data/formats tests/data/named tests/data/storage tests/graph/exchange/test_nir_file.py tests/released

.PHONY: demo docs test test-gpu test-versions test-highest test-lowest-direct lint install

demo: install
	$(BIN)/spikeproof demo

docs: install
	$(BIN)/python -m docs.generate

test: lint
	$(BIN)/pytest $(WORKERS)

test-gpu: $(VENV)/.dev
	SPIKEPROOF_TEST_GPU=1 $(BIN)/pytest -n auto --maxprocesses 16 tests/gpu

# The ends of the ranges in pyproject.toml. Each downloads its own torch, gigabytes with CUDA, so CI leaves
# this out. UV_TORCH_BACKEND=cpu takes the smaller builds where PyTorch's own index can be reached.
test-versions: test-highest test-lowest-direct

test-highest test-lowest-direct: test-%: $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/$*
	$(UV_PIP) $(VENV)/$* --resolution $* --all-extras -r pyproject.toml -e .
	$(UV_PIP) $(VENV)/$* -r requirements/tests.txt
	$(UV_PIP) $(VENV)/$* --no-deps -r requirements/oracles.txt
	$(VENV)/$*/bin/pytest $(WORKERS) $(VERSION_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.installed $(wildcard requirements/*.txt)
	$(PIP) -e ".[aedat,parquet,tensorboard]" -r requirements/dev.txt
	$(PIP) --no-deps -r requirements/oracles.txt
	$(PIP) --no-deps --upgrade --target $(VENV)/spikingjelly-14 spikingjelly==0.0.0.0.14
	touch $@
