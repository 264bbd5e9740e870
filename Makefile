# `make demo` and `make test` set up everything they need, in $(VENV).
PYTHON ?= python3
VENV ?= .venv

# CUDA 13 needs driver 580. Its wheels bring nvcc, so no toolkit has to be installed.
driver := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]\+')
JAX ?= $(if $(driver),jax[cuda$(shell [ $(driver) -ge 580 ] && echo 13 || echo 12)],jax)

# The demo needs no kernels for a GPU that is not there, and they take minutes to compile.
ifeq ($(or $(MAKECMDGOALS),demo),demo)
export JAX_MTA_CUDA ?= $(if $(driver),auto,off)
export JAX_MTA_HIP ?= $(if $(wildcard /dev/kfd),auto,off)
endif

python := $(VENV)/bin/python
pytest := $(python) -m pytest -n auto --maxprocesses 8 --dist worksteal
# Named after the settings, so that changing one installs again.
settings := $(JAX) $(or $(JAX_MTA_CUDA),auto) $(or $(JAX_MTA_HIP),auto) $(JAX_MTA_DISABLE_OPS) $(CMAKE_ARGS) \
  $(CUDACXX) $(CUDAARCHS) $(CUDAFLAGS) $(HIPCXX) $(HIPFLAGS) $(CXXFLAGS)
installed := $(VENV)/installed-$(firstword $(shell echo '$(subst ',,$(settings))' | cksum))
sources := CMakeLists.txt pyproject.toml $(shell find cmake ffi jax_mta -type f -not -name '*.pyc')
native := $(shell find ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-all lint benchmark rules wheels docs

demo: $(installed)
	$(python) examples/train_lm.py $(ARGS)

test: $(installed)
	$(pytest) -m 'not long' $(ARGS)

test-all: $(installed)
	$(pytest) $(ARGS)

benchmark: $(installed)
	$(python) -m benchmarks $(ARGS)

# Writes ffi/rules from the rules in Python, which needs an earlier build, and then builds them.
rules:
	$(if $(wildcard $(VENV)/installed-*),,$(MAKE) $(installed))
	$(python) -m jax_mta._headers
	$(MAKE) $(installed)

# In an environment of its own, as it needs no build. mkdocstrings formats signatures with ruff.
docs:
	$(PYTHON) -m venv $(VENV)-docs
	$(VENV)-docs/bin/python -m pip install --quiet 'mkdocs>=1.6,<2' mkdocs-material 'mkdocstrings-python>=2,<3' ruff
	$(VENV)-docs/bin/python -m mkdocs build $(ARGS)

wheels:
	scripts/wheels

lint: $(installed)
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(VENV)/bin/clang-format --dry-run --Werror $(native)
	$(python) -m mypy
	$(VENV)/bin/lint-imports --no-cache

# JAX goes first, so that the build finds the nvcc that comes with it.
$(installed): $(sources)
	rm -f $(VENV)/installed-*
	$(PYTHON) -m venv $(VENV)
	$(python) -m pip install --quiet '$(JAX)'
	@echo 'Building jax_mta. With GPU back ends this takes a few minutes.'
	$(python) -m pip install --quiet '.[test,lint]'
	$(python) -m jax_mta
	touch $@
