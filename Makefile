PYTHON ?= python3
VENV ?= .venv
# The extra that suits the driver and the cards: cuda13, cuda12, or none without a GPU.
ifeq ($(origin CUDA),undefined)
CUDA := $(shell sh deploy/choose-extra.sh)
endif
# The tests compile the kernels with NVRTC even without a GPU.
TEST_CUDA := $(or $(CUDA),$(if $(filter Linux,$(shell uname)),cuda13))
comma := ,
TEST_EXTRAS := test,lint$(if $(TEST_CUDA),$(comma)$(TEST_CUDA)$(comma)$(subst cuda,nvjpeg,$(TEST_CUDA)))
OPTIONAL_EXTRAS := browser,cluster,fuzz,references,training,transformers
# The processes of `make test`. A GPU's tests measure its memory and force races, so it has just one.
JOBS ?= $(if $(CUDA),0,2)
BUILD_INPUTS := pyproject.toml setup.py $(wildcard warmpix/native/*.[ch] warmpix/ops/*/view*.c*)
COUNT ?= 1000000
SEED ?= 0
# CuPy's two builds share their files, and it takes the newest NVRTC that it finds.
remove_other = if $(VENV)/bin/python -m pip show -q cupy-$(filter-out $(1),cuda12 cuda13)x 2>/dev/null; \
	then rm -f $(VENV)/.run* $(VENV)/.test* $(VENV)/.all* && \
	$(VENV)/bin/python -m pip uninstall -qy cupy-cuda12x cupy-cuda13x nvidia-cuda-nvrtc; fi
# The tests start hundreds of Pythons, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all lint fuzz pynvjpeg

run: $(VENV)/.run$(CUDA)
	$(VENV)/bin/warmpix serve $(ARGS)

test: $(VENV)/.test$(TEST_CUDA)
	$(VENV)/bin/python -m pytest -m "not slow" -n $(JOBS) --dist loadfile $(ARGS)

test-all: $(VENV)/.all$(TEST_CUDA)
	$(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/.test$(TEST_CUDA)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

fuzz: $(VENV)/.test$(TEST_CUDA)
	$(VENV)/bin/python -m pip install -q -e ".[fuzz]"
	$(VENV)/bin/python -m tests.support.fuzz_outline $(COUNT) $(SEED)
	$(VENV)/bin/python -m tests.support.fuzz_kernels $(COUNT) $(SEED) sequential
	$(VENV)/bin/python -m tests.support.fuzz_kernels $(COUNT) $(SEED) progressive
	$(VENV)/bin/python -m tests.support.fuzz_kernels $(COUNT) $(SEED) png

# pynvjpeg has no wheel, and its build names neither its needs nor where CUDA is.
pynvjpeg: | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[cuda13,nvjpeg13]" "cuda-toolkit[crt,cccl]==13.*" setuptools wheel
	cuda=$$(echo $(abspath $(VENV))/lib/python*/site-packages/nvidia/cu13) && \
	ln -sf libnvjpeg.so.13 $$cuda/lib/libnvjpeg.so && ln -sf libcudart.so.13 $$cuda/lib/libcudart.so && \
	CPATH=$$cuda/include LIBRARY_PATH=$$cuda/lib LDFLAGS="-Wl,-rpath,$$cuda/lib" \
	$(VENV)/bin/python -m pip install -q --no-build-isolation --no-cache-dir -e ".[pynvjpeg]"

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run$(CUDA): $(BUILD_INPUTS) | $(VENV)/bin/python
	$(if $(CUDA),@$(call remove_other,$(CUDA)))
	$(VENV)/bin/python -m pip install -q -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/.test$(TEST_CUDA): $(BUILD_INPUTS) | $(VENV)/bin/python
	$(if $(TEST_CUDA),@$(call remove_other,$(TEST_CUDA)))
	$(VENV)/bin/python -m pip install -q -e ".[$(TEST_EXTRAS)]"
	touch $@

$(VENV)/.all$(TEST_CUDA): $(VENV)/.test$(TEST_CUDA)
	$(VENV)/bin/python -m pip install -q -e ".[$(TEST_EXTRAS),$(OPTIONAL_EXTRAS)]"
	touch $@
