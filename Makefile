SHELL := bash
TOOLS := . scripts/toolchain.sh &&
SOURCES := $(shell find ffi -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# ON builds the host libraries with AddressSanitizer.
SANITIZE ?= OFF

.PHONY: build demo test lint format clean

build: .venv/ready
	$(TOOLS) VOLTUR_ARCHITECTURES=$${VOLTUR_ARCHITECTURES:-all} \
	  pip install --quiet --no-build-isolation --no-deps --editable . -C build-dir=build/dev \
	  $(addprefix -C cmake.define.,VOLTUR_HOST=ON VOLTUR_SANITIZE=$(SANITIZE) \
	    VOLTUR_FFI_INCLUDE="$(CURDIR)/.venv/aside/ffi-headers/jaxlib/include")

demo: build
	$(TOOLS) voltur demo

test: build
	$(TOOLS) pytest -n 2

lint: .venv/ready
	$(TOOLS) ruff check . && ruff format --check . && mypy
	$(TOOLS) clang-format --dry-run --Werror $(SOURCES)

format: .venv/ready
	$(TOOLS) ruff check --fix-only --quiet . && ruff format . && clang-format -i $(SOURCES)

clean:
	rm -rf build dist .venv .toolchain

.venv/ready: environment.yml scripts/setup.sh $(wildcard requirements/*.txt)
	bash scripts/setup.sh
	touch $@
