VERSION := $(shell cat .python-version)
path_of = $(shell $(1) -c 'import sys; print(sys.executable)' 2>/dev/null)
# Any later Python serves the demo. It is sought outside, where pyenv does not obey .python-version.
PYTHON ?= $(or $(call path_of,python$(VERSION)),$(call path_of,cd / && python3),python3)
VENV ?= .venv
BIN := $(VENV)/bin
TOOLS := $(CURDIR)/.tools
NATIVE := $(shell find csrc tests/shim tests/native examples -name '*.h' -o -name '*.cpp' -o -name '*.cu*')
BUILD_INPUTS := .python-version pyproject.toml setup.py build_native.py $(NATIVE)

.PHONY: demo test lint bench gpu-check release-check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	@test -e $(BIN)/python$(VERSION) || { echo "The dev extra needs Python $(VERSION), and $(VENV) has \
	$$($(BIN)/python --version). Install python$(VERSION), and delete $(VENV)." >&2; exit 1; }
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/pano demo

test release-check: export PANO_TEST_OPENCV_4 = $(TOOLS)/opencv-4
test: $(VENV)/.installed-dev $(TOOLS)/opencv-4
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/pytest -q bench --report=reports/bench.json --benchmark-columns=median,iqr $(ARGS)
	$(BIN)/python bench/report.py reports/bench.json

# Offline, so it uses the Python that it finds unless this checkout has its own.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) bench/gpu_check.py $(ARGS)

# Releases that are tested beside the environment's own. OpenCV 4 is the last to read Caffe files,
# and OpenVINO holds the environment's NumPy back.
$(TOOLS)/opencv-4: RELEASE = opencv-python-headless<5
$(TOOLS)/numpy-latest: RELEASE = numpy>=2.6
$(TOOLS)/triton-3.6: RELEASE = triton==3.6.0
$(addprefix $(TOOLS)/,opencv-4 numpy-latest triton-3.6): | $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ '$(RELEASE)'

# TensorRT's bindings without its libraries, for Python 3.11, the last that 8.6 has them for.
TENSORRT_BINDINGS := $(addprefix $(TOOLS)/tensorrt-,8.6 10 11)
$(TOOLS)/tensorrt-8.6: RELEASE = tensorrt-bindings==8.6.1
$(TOOLS)/tensorrt-10: RELEASE = tensorrt-cu12-bindings==10.0.1
$(TOOLS)/tensorrt-11: RELEASE = tensorrt-cu13-bindings==11.*
$(TENSORRT_BINDINGS): | $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --no-deps --python-version 3.11 --target $@ '$(RELEASE)'

$(TOOLS)/cuda-9.2: CONDA = cudatoolkit=9.2
$(TOOLS)/aarch64: CONDA = gxx_impl_linux-aarch64
$(TOOLS)/python-%: CONDA = python=$(subst python-,,$(@F))
$(addprefix $(TOOLS)/,cuda-9.2 aarch64 python-3.11 python-3.12 python-$(VERSION) python-3.15):
	micromamba create --quiet --yes --prefix $@ --channel conda-forge $(CONDA)

release-check: export PANO_TEST_CUDA_9 = $(TOOLS)/cuda-9.2
release-check: export PANO_TEST_AARCH64_CXX = $(TOOLS)/aarch64/bin/aarch64-conda-linux-gnu-g++
release-check: export PANO_TEST_PYTHONS = $(TOOLS)/python-3.12/bin:$(TOOLS)/python-3.15/bin
release-check: export PANO_TEST_TENSORRT_BINDINGS = $(TOOLS)
release-check: $(TENSORRT_BINDINGS) $(TOOLS)/python-3.11
release-check: $(VENV)/.installed-dev $(addprefix $(TOOLS)/,opencv-4 numpy-latest triton-3.6)
release-check: $(addprefix $(TOOLS)/,cuda-9.2 aarch64 python-3.12 python-3.15)
	$(BIN)/pytest -q -m 'huge or release'
	PYTHONPATH=$(TOOLS)/numpy-latest $(MAKE) test ARGS=--ignore=tests/native
	PYTHONPATH=$(TOOLS)/triton-3.6 $(BIN)/pytest -q -n 2 -m '' tests/native/test_triton_compiles.py
