PYTHON ?= python3
JOBS ?= 2
FXQ_TORCH ?= all
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
export FXQ_BUILD_CACHE ?= $(CURDIR)/build/bindings

CPP := $(shell find csrc tests -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := $(filter csrc/%,$(CPP)) CMakeLists.txt csrc/kernels/CMakeLists.txt pyproject.toml \
	scripts/build_bindings.py python/fxq_binding/compiler.py python/fxq_binding/torches.py

.PHONY: build test test-slow test-arm test-sanitizers wheel test-wheel gpu demo bench lint format clean

build: .venv/.built

.venv/.installed: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

.venv/.built: .venv/.installed $(BUILD_INPUTS)
	FXQ_TORCH= $(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable . \
		--config-settings=build-dir=build/dev \
		--config-settings=cmake.define.FXQ_WARNINGS_AS_ERRORS=$(if $(CI),ON,OFF)
	touch $@

# Threads that spin while they wait would starve the other process.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadgroup

test: build
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: build
	$(PYTEST) -m slow $(ARGS)

# The kernels alone, so it needs no .venv. Static linking spares qemu a search for ARM libraries.
test-arm:
	@for tool in aarch64-linux-gnu-g++ qemu-aarch64-static cmake; do \
		command -v $$tool > /dev/null && continue; \
		echo "$$tool is missing. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user-static cmake" >&2; \
		exit 1; \
	done
	cmake -S tests/native -B build/arm -G 'Unix Makefiles' \
		--toolchain $(CURDIR)/tests/native/aarch64.cmake --log-level=WARNING \
		-DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static \
		-DFXQ_WARNINGS_AS_ERRORS=$(if $(CI),ON,OFF)
	cmake --build build/arm --parallel $(JOBS) -- --no-print-directory
	qemu-aarch64-static -cpu max build/arm/test_kernels neon_dot neon
	qemu-aarch64-static -cpu cortex-a53 build/arm/test_kernels neon

test-sanitizers:
	cmake -S tests/native -B build/sanitizers -G 'Unix Makefiles' --log-level=WARNING \
		-DCMAKE_CXX_FLAGS='-O1 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all'
	cmake --build build/sanitizers --parallel $(JOBS) -- --no-print-directory
	build/sanitizers/test_kernels

# The wheel is built from the sdist, so a file that the sdist lacks fails here.
wheel: .venv/.installed
	rm -rf dist build/wheel
	FXQ_TORCH=$(FXQ_TORCH) $(BIN)/python -m build --no-isolation --outdir build/wheel
	$(BIN)/python scripts/repair_wheel.py build/wheel/*.whl dist
	mv build/wheel/*.tar.gz dist

# Each binding takes minutes, so this wheel has two.
test-wheel:
	$(MAKE) wheel FXQ_TORCH=oldest,newest
	$(BIN)/python scripts/try_install.py wheel:pip:oldest wheel:uv:newest

gpu:
	PYTHON=$(PYTHON) scripts/try-gpu.sh $(ARGS)

demo: build
	$(BIN)/python -m examples.demo $(ARGS)

bench: build
	$(BIN)/python -m bench $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.installed
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build dist .venv/.built
