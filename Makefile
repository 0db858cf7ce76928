PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

CPP := $(shell find csrc tests -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := $(filter csrc/%,$(CPP)) CMakeLists.txt csrc/kernels/CMakeLists.txt cmake/Torch.cmake pyproject.toml

.PHONY: build test demo bench lint format clean

build: .venv/.built

.venv/.installed: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

.venv/.built: .venv/.installed $(BUILD_INPUTS)
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable . \
		--config-settings=build-dir=build/dev \
		--config-settings=cmake.define.FXQ_WARNINGS_AS_ERRORS=$(if $(CI),ON,OFF)
	touch $@

test: build
	$(BIN)/python -m pytest $(ARGS)

demo: build
	$(BIN)/python -m examples.demo $(ARGS)

bench: build
	$(BIN)/python -m bench $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.installed
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build .venv/.built
