PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test,lint
JOBS ?= 2
# More requirements for each install, such as the versions to test.
PINS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
KERNEL := normjax/_backends/cpu
SOURCES := pyproject.toml $(KERNEL)/CMakeLists.txt $(wildcard $(KERNEL)/src/*)

# What normjax and the extras in $(1) depend on, to install that without compiling the kernels.
requirements = $(shell $(PYTHON) -c 'import shlex, sys, tomllib; \
  project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
  extras = [project["optional-dependencies"][name] for name in sys.argv[1:]]; \
  print(shlex.join(sum(extras, project["dependencies"])))' $(1))

.PHONY: demo test lint docs wheel bench counts stress

demo:
	@echo "== 1 of 3: installing into $(VENV), while the CPU kernels compile"
	@$(MAKE) --no-print-directory --silent --jobs=2 $(VENV)/.kernels $(VENV)/.demo
	@echo "== 2 of 3: checking gradients"
	$(BIN)/normjax verify --function batch_norm layer_norm --dtype float32
	@echo "== 3 of 3: training a conv net on digits"
	$(BIN)/normjax train digits

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Any warning fails the build: a broken link, a page out of reach, a public name left out.
docs: $(VENV)/.docs
	rm -rf build/site docs/api/generated
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/site
	@echo "The site is in build/site/index.html"

# auditwheel gives the wheel the oldest manylinux tag that this machine's C library allows.
wheel: | $(BIN)/python
	$(INSTALL) --quiet auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/python -m pip wheel --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

bench: $(VENV)/.installed
	$(INSTALL) --quiet torch $(PINS)
	$(BIN)/python -m experiments.benchmarks $(ARGS)

# Needs Python 3.12 or later, and no device or driver. Without libtpu, the TPU is reported as skipped.
counts:
	$(PYTHON) -m venv .venv-counts
	.venv-counts/bin/python -m pip install --quiet jax==0.12.1 jax-cuda13-plugin==0.12.1 nvidia-cuda-nvcc flax optax
	-.venv-counts/bin/python -m pip install --quiet "jax[tpu]==0.12.1"
	.venv-counts/bin/python -m experiments.benchmarks.absent $(ARGS)

stress:
	tests/kernel/stress.sh $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	@echo "== Installing into $(VENV), and compiling the CPU kernels"
	$(INSTALL) --quiet --editable ".[$(EXTRAS)]" $(PINS)
	touch $@ $(VENV)/.kernels

# Only a verbose pip shows the compiler's progress.
$(VENV)/.kernels: $(SOURCES) | $(BIN)/python
	PIP_COMPILE=0 $(INSTALL) --verbose --no-deps --editable .
	touch $@

# The demo reads no CSV, and writes no logs for TensorBoard.
$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) --no-compile $(filter-out 'pandas% tensorboardX,$(call requirements,experiments)) $(PINS)
	touch $@

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet $(call requirements,experiments docs) $(PINS)
	touch $@
