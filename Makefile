PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
STAMP := $(VENV)/.installed
# The version that we test and measure with. Users may have any that setup.py allows.
TORCH := torch==2.13.0

.PHONY: test lint example bench test-gpu bench-gpu

# The ranks of these tests are forked, which a process that has touched a GPU cannot be. See test-gpu.
test: $(STAMP)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

example: $(STAMP)
	$(BIN)/python examples/train_gpt.py $(ARGS)

bench: $(STAMP)
	$(BIN)/python benchmarks/step.py $(ARGS)

# These two install nothing. They use the torch that PYTHON has, which is the one that fits the machine's GPU.
test-gpu:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(PYTHON) -m pytest test/gpu -k 'not rehearsal' $(ARGS)

bench-gpu:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(PYTHON) $(if $(GPUS),-m torch.distributed.run --standalone --nproc-per-node=$(GPUS)) benchmarks/gpu.py $(ARGS)

# torch goes first, or the open range in setup.py would fetch the newest release.
$(STAMP): setup.py Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(TORCH)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@
