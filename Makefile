# Every target sets up what it needs in .venv.
# Only what is imported gets compiled, and it must be kept.
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
comma := ,
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o '^GPU')
EXTRAS ?= test,lint,mpi,plot$(if $(GPU),$(comma)cuda)
# Without a GPU, any build of this version serves; a CPU build is used where the index has one.
TORCH ?= $(if $(GPU),torch,torch==2.13.0)
READY := $(VENV)/ready-$(subst $(comma),-,$(EXTRAS))
WORKERS := -n auto --maxprocesses 12 --dist worksteal

.PHONY: verify install test test-all test-amd test-gpu softnet test-network bench lint clangd

verify: $(READY)
	$(BIN)/ll-ep verify

install: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -q $(WORKERS) -m 'not slow and not amd and not network'

test-all: test test-amd
	$(BIN)/python -m pytest -q $(WORKERS) -m slow

# Runs AMD's code objects in an interpreter. With ALL=1, every set-up runs for both chips.
test-amd: $(READY)
	$(BIN)/python -m pytest -q $(WORKERS) -m 'amd$(if $(ALL),, and not exhaustive)'

test-gpu: $(READY)
	$(BIN)/python -m pytest -q $(WORKERS) -m gpu

softnet: $(READY)
	$(BIN)/pip install -q --no-compile -e '.[cuda,softnet]'
	NVCC=$$(realpath $(VENV)/lib/*/site-packages/nvidia/cu13/bin/nvcc) tools/softnet/build $(ARCH)

test-network: softnet
	$(BIN)/python -m pytest -q -m network

bench: $(READY)
	$(BIN)/ll-ep bench --method mirror

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests tools -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu')

# Writes the config.h of a shape that has every path, where csrc/compile_flags.txt looks for it.
clangd: $(READY)
	rm -rf build/clangd
	LL_EP_DUMP=build/clangd $(BIN)/ll-ep verify --device cpu --transport local --ranks 2 \
	  --ranks-per-node 1 --route relay --combine-input --experts 8 --hidden 256 --top-k 2 --max-tokens 8
	cp build/clangd/*/config.h build/clangd

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile '$(TORCH)' -e '.[$(EXTRAS)]'
	touch $@
