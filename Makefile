PYTHON ?= python3
VENV ?= .venv
# The CUDA extra that the driver supports: cuda13, cuda12, or none without a GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA Version: (12|13).*/cuda\1/p; s/.*CUDA Version: (1[4-9]).*/cuda13/p')
# The tests compile the kernels with NVRTC even without a GPU.
TEST_CUDA := $(or $(CUDA),$(if $(filter Linux,$(shell uname)),cuda13))
BUILD_INPUTS := pyproject.toml setup.py warmpix/device/_pack.c
comma := ,

.PHONY: run test lint

run: $(VENV)/.run$(CUDA)
	$(VENV)/bin/warmpix serve $(ARGS)

test: $(VENV)/.test$(TEST_CUDA)
	$(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/.test$(TEST_CUDA)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run$(CUDA): $(BUILD_INPUTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/.test$(TEST_CUDA): $(BUILD_INPUTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[test,lint$(if $(TEST_CUDA),$(comma)$(TEST_CUDA))]"
	touch $@
