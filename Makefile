# Each target installs what it lacks (and says so first), builds and runs.
# With your own packages, plain CMake does too: cmake --preset release && cmake --build --preset release

BUILD ?= build
SANITIZE_BUILD ?= build-sanitize
CMAKE_FLAGS ?=
# OFF makes a full build slower, and the build after a small change much faster.
BUNDLES ?= ON
JOBS ?= $(shell nproc)
# Most tests start a worker for each core.
PYTEST_JOBS ?= 2
SOAK_TIME ?= 20m

VENV := .venv/bin
export ATTNCHECK ?= $(abspath $(BUILD))/attncheck
export ATTNCHECK_PYTHON ?= $(CURDIR)/$(VENV)/python
export CMAKE_GENERATOR ?= Ninja
# The oracles' matrices are small, and more threads only spin.
export OPENBLAS_NUM_THREADS ?= 1
# Each test would otherwise compile PyTorch's modules anew.
unexport PYTHONDONTWRITEBYTECODE

NVCC := $(or $(CUDACXX),$(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc))
ifneq ($(NVCC),)
export CUDACXX := $(NVCC)
endif

# For the test of the reports' pages. Ubuntu has Chromium only as a snap, which containers cannot install.
BROWSER_PACKAGE := $(shell grep -qsx ID=debian /etc/os-release && echo chromium)

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build configure packages demo test soak lint format sanitize wheels test-arm clean

packages:
	@scripts/install-system.sh g++ cmake ninja-build ccache libeigen3-dev librapidcheck-dev libcli11-dev \
	  nlohmann-json3-dev libfmt-dev libgtest-dev

configure: packages
	@scripts/install-python.sh build
	cmake --preset release -B $(BUILD) -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/python" \
	  -DATTNCHECK_BUNDLES=$(BUNDLES) $(CMAKE_FLAGS)

build: configure
	cmake --build $(BUILD) --parallel $(JOBS)

demo: configure
	cmake --build $(BUILD) --parallel $(JOBS) --target product
	$(BUILD)/attncheck demo

# PyTorch and the browser are downloaded while the compiler works.
test: configure
	(scripts/install-python.sh test && scripts/install-system.sh git qemu-user $(BROWSER_PACKAGE)) & download=$$!; \
	  cmake --build $(BUILD) --parallel $(JOBS); built=$$?; wait $$download && exit $$built
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(VENV)/pytest --numprocesses $(PYTEST_JOBS) --dist loadfile --durations 10

soak: build
	@scripts/install-python.sh test
	$(BUILD)/attncheck fuzz cpu --time $(SOAK_TIME)
	@if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then \
	  set -x; $(BUILD)/attncheck fuzz cuda --time $(SOAK_TIME); \
	else echo "No GPU: cuda is not fuzzed."; fi
	$(VENV)/pytest -m soak

lint: configure
	@scripts/install-python.sh test lint
	scripts/sources.sh c h cpp hpp cu cuh | xargs $(VENV)/clang-format --dry-run --Werror
	$(VENV)/ruff format --check .
	$(VENV)/ruff check .
	$(VENV)/mypy
	$(VENV)/python scripts/tidy.py --build $(BUILD) --jobs $(JOBS)

format:
	@scripts/install-python.sh lint
	scripts/sources.sh c h cpp hpp cu cuh | xargs $(VENV)/clang-format -i
	$(VENV)/ruff format .

sanitize: packages
	cmake --preset sanitize -B $(SANITIZE_BUILD) $(CMAKE_FLAGS)
	cmake --build $(SANITIZE_BUILD) --parallel $(JOBS)
	ctest --test-dir $(SANITIZE_BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error

wheels:
	scripts/build-wheels.sh

test-arm:
	JOBS=$(JOBS) scripts/test-on-arm.sh

clean:
	rm -rf $(BUILD) $(SANITIZE_BUILD) build-wheel build-arm build-manylinux-*
