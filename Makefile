SHELL := bash
TOOLS := . scripts/toolchain.sh &&
SOURCES := $(shell find ffi tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# ON builds the host libraries with AddressSanitizer.
SANITIZE ?= OFF
# The host library of `make quick`.
LIBRARY ?= sm75

.PHONY: build wheels replay misuse probes demo quick test test-clients figures cards lint format clean

# Installs voltur into .venv with these CUDA libraries and these host libraries, and no others.
# Only a verbose pip shows the build's progress.
install = $(TOOLS) VOLTUR_ARCHITECTURES=$(1) \
  pip install --verbose --no-build-isolation --no-deps --editable . -C build-dir=build/dev \
  -C install.strip=false -C cmake.define.VOLTUR_HOST=$(2) -C cmake.define.VOLTUR_SANITIZE=$(SANITIZE)

build: .venv/ready
	$(call install,$${VOLTUR_ARCHITECTURES:-all},ON)

wheels: .venv/ready
	bash scripts/wheels.sh

# For scripts/sanitize.sh.
replay: build
	mkdir -p build/replay
	$(TOOLS) set -eo pipefail; for library in sm70 sm75 sm80; do \
	  cmake --build build/dev --target replay_$$library; mv build/dev/replay_$$library build/replay; \
	  python tests/replay/record.py $$library check | gzip -1 > build/replay/$$library.gz; done

# For tests/ops/test_handlers.py.
misuse: build
	$(TOOLS) cmake --build build/dev --target misuse_sm70 misuse_sm75 misuse_sm80

# For tests/primitives/.
probes: build
	$(TOOLS) cmake --build build/dev --target probes

# Builds only the GPU's library, or with no GPU the sm75 host library.
demo: .venv/ready
	$(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(call install,auto,OFF),$(call install,none,sm75))
	$(TOOLS) voltur demo

# Builds one host library, and runs `voltur check` on it, or else the kernel tests in TESTS.
quick: .venv/ready
	$(call install,none,$(LIBRARY))
	$(TOOLS) $(if $(TESTS),pytest -n 2 -k $(LIBRARY)-host $(TESTS),voltur check -i $(LIBRARY)-host)

test: misuse probes
	if [ -d .toolchain ]; then bash scripts/wheels.sh; else echo "Skipped the wheels: no toolchain."; fi
	$(TOOLS) pytest -n 2

# CLIENTS names some of the files in requirements/clients/; by default, all.
test-clients: build
	bash scripts/clients.sh $(CLIENTS)

figures: build
	$(TOOLS) python -m tools.figures

cards: build
	$(TOOLS) python -m tools.cards

lint: .venv/ready
	$(TOOLS) ruff check . && ruff format --check . && mypy && lint-imports
	$(TOOLS) clang-format --dry-run --Werror $(SOURCES)
	$(TOOLS) if [ -d .toolchain ]; then actionlint; else echo "Skipped actionlint: no toolchain."; fi

format: .venv/ready
	$(TOOLS) ruff check --fix-only --quiet . && ruff format . && clang-format -i $(SOURCES)

clean:
	rm -rf build dist .venv .toolchain

.venv/ready: environment.yml scripts/setup.sh $(wildcard requirements/*.txt)
	bash scripts/setup.sh
	touch $@
