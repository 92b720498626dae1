PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
CUDA := .venv-cuda
ON_NULL_CARD := tests/null_cuda/run $(CUDA)
INTERPRETED := TRITON_INTERPRET=1 $(CUDA)/bin/python -m pytest -n 2 tests/interpreted
OLDEST := .venv-oldest-$(notdir $(PYTHON))
# pip would compile every file on one core, the libraries' own tests included.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib src || true

.PHONY: demo serve test quick oldest exhaustive matrix cuda cuda-quick cuda-benchmark lint soak benchmark

demo: .venv/.installed
	$(BIN)/diffloom demo

serve: .venv/.installed
	$(BIN)/diffloom serve starter $(addprefix --loras ,$(wildcard demo-output))

test: .venv/.installed-dev
	$(PYTEST) -m "not exhaustive and not matrix"

exhaustive: .venv/.installed-dev
	$(PYTEST) -m "exhaustive and not matrix"

matrix: .venv/.installed-dev
	$(PYTEST) -m matrix

quick: .venv/.installed-dev
	$(PYTEST) -m "not slow and not exhaustive and not matrix"

# torch's CUDA build, on simulated GPUs that compute nothing. It needs Linux on x86-64, gcc and 7 GB of disk, but no GPU.
cuda: $(CUDA)/.installed
	$(INTERPRETED)
	$(ON_NULL_CARD) python -m pytest -n 2 --dist worksteal tests/cuda

cuda-quick: $(CUDA)/.installed
	$(INTERPRETED) -m "not matrix"
	$(ON_NULL_CARD) python -m pytest -n 2 --dist worksteal tests/cuda -m "not exhaustive and not matrix"

cuda-benchmark: $(CUDA)/.installed
	$(ON_NULL_CARD) python benchmarks/null_cards.py

# From the source tree, as on an accelerator's own stack. Choose the interpreter with PYTHON=python3.12.
oldest: $(OLDEST)/.installed
	PYTHONPATH=$(CURDIR)/src $(OLDEST)/bin/python -m pytest -n 2 --dist worksteal -m "not slow"
	PYTHONPATH=$(CURDIR)/src $(OLDEST)/bin/python -m pytest -n 2 tests/cli/test_plain_container.py tests/cli/test_offline.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: .venv/.installed-dev
	$(BIN)/python tests/soak.py

benchmark: .venv/.installed-dev
	$(INSTALL) openvino==2026.5.1
	$(BIN)/python benchmarks/step.py --also openvino --also int8
	$(BIN)/python benchmarks/image.py
	$(BIN)/python benchmarks/jobs.py lora-speed compiled-start

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --constraint requirements-dev.txt --editable .
	$(COMPILE)
	touch $@

.venv/.installed-dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-dev.txt --editable '.[all]'
	$(COMPILE)
	touch $@ .venv/.installed

$(CUDA)/.installed: pyproject.toml requirements-dev.txt requirements-cuda.txt
	$(PYTHON) -m venv $(CUDA)
	grep -v '^torch==' requirements-dev.txt > $(CUDA)/constraints.txt
	$(CUDA)/bin/python -m pip install --quiet --no-compile --constraint $(CUDA)/constraints.txt \
		--requirement requirements-cuda.txt --editable .
	$(CUDA)/bin/python -m compileall -qq -j 0 -x '/tests?/' $(CUDA)/lib src || true
	touch $@

# The package is installed only to get its dependencies, and to check that its ranges admit these versions.
$(OLDEST)/.installed: pyproject.toml requirements-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --requirement requirements-oldest.txt '.[all]'
	$(OLDEST)/bin/python -m pip uninstall --quiet --yes diffloom
	touch $@
