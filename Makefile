PYTHON ?= python3
BIN := .venv/bin

# Many tests start a process, which would compile all its imports again if bytecode were not kept.
export PYTHONPYCACHEPREFIX := $(abspath .venv/pycache)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-mlir mlir test-large test-stand-in fuzz fuzz-faults fuzz-sources gpu gpu-bundle test-gpu-bundle oracle lint bench

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/test.installed
	$(BIN)/python -m pytest -n auto --dist worksteal

test-full: oracle mlir test-stand-in
	$(BIN)/python -m pytest -n auto --full

# It also needs upstream's mlir-opt and a Vulkan driver, which `.ci/run` installs on Debian.
test-mlir: .venv/test.installed oracle mlir
	EINSMITH_REQUIRE_MLIR=1 $(BIN)/python -m pytest -n auto --full tests/backends/mlir

test-large: .venv/test.installed
	$(BIN)/python -m pytest --large tests/large

# It needs the C compilers, valgrind and qemu that `.ci/run` installs on Debian.
.PHONY: test-export
test-export: .venv/test.installed
	EINSMITH_REQUIRE_C=1 $(BIN)/python -m pytest -n auto --full tests/export tests/backends/test_arm.py \
		--ignore tests/export/test_avx512.py

# It needs Debian's bochs and bochs-term.
.PHONY: test-avx512
test-avx512: .venv/test.installed
	EINSMITH_REQUIRE_C=1 $(BIN)/python -m pytest -n auto --full tests/export/test_avx512.py

# The manual's commands, with those that install or take long, in a fresh copy of this checkout.
.PHONY: test-manual
test-manual: .venv/test.installed
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && \
		$(BIN)/python -m pytest -v -rs --full --manual="$$copy" tests/manual/test_commands.py

# A run that is stopped goes on where it was.
PROGRAMS ?= 0:20000
fuzz: .venv/test.installed oracle mlir
	$(BIN)/python tests/fuzz $(PROGRAMS)

# Plants each fault of tests/fuzz/faults.py in turn, and runs programs until one fails.
fuzz-faults: .venv/test.installed oracle mlir
	$(BIN)/python tests/fuzz $(PROGRAMS) --plant

# Each batch is 130 damaged sources.
BATCHES ?= 0:1000
fuzz-sources: .venv/test.installed
	$(BIN)/python -m pytest -n auto tests/fuzz/test_mutations.py tests/fuzz/test_slice_mutations.py --fuzz $(BATCHES)

# Real pycuda, on a stand-in for the driver. It needs g++ and a CUDA toolkit, but no GPU.
test-stand-in: .venv/test.installed
	PATH="$(abspath $(BIN)):$$PATH" tests/stand_in/build.sh .venv/stand-in
	LD_LIBRARY_PATH=.venv/stand-in PYTHONPATH=.venv/stand-in:tests/stand_in \
		$(BIN)/python -m pytest -p plugin --gpu tests/backends/cuda/test_arrays.py tests/examples/test_tour.py

gpu: .venv/test.installed .venv/cuda.installed .venv/bench.installed
	$(BIN)/python -m pytest -n 8 --gpu --full
	$(BIN)/python benchmarks/gpu_race.py

# What an offline GPU machine lacks. GPU_PYTHON must be of the version that the machine has.
GPU_PYTHON ?= python3.12
PYCUDA_OPTIMISATION ?= -O2
BUNDLE := .gpu-bundle
STAGE := .venv-gpu
ARCHIVES := $(foreach name,packages llvmlite nvvm,$(BUNDLE)/$(name).tar.xz)

gpu-bundle: $(ARCHIVES)
	git ls-files -z --cached --others --exclude-standard | \
		tar --null --files-from - --ignore-failed-read -czf $(BUNDLE)/source.tar.gz
	cp tests/gpu_bundle/run.sh $(BUNDLE)/run
	@size=$$(du -sk $(BUNDLE) | cut -f1); echo "$(BUNDLE) takes $$size KiB of 61440"; [ $$size -lt 61440 ]

# The bundle's smoke test, on the stand-in and with little else installed.
BUNDLE_ARGUMENTS ?= smoke
test-gpu-bundle: gpu-bundle stand-in-for-bundle
	LD_LIBRARY_PATH=$(abspath $(STAGE)/stand-in) PYTHONPATH=$(abspath tests/stand_in) PYTEST_PLUGINS=plugin \
		PYTHON=$(STAGE)/bin/python $(BUNDLE)/run --report $(STAGE)/report $(BUNDLE_ARGUMENTS)

$(BUNDLE)/%.tar.xz: tests/gpu_bundle/pack.sh pyproject.toml | $(STAGE)/installed
	mkdir -p $(BUNDLE)
	PATH="$(abspath $(STAGE)/bin):$$PATH" $< $* $(STAGE) $@

$(BUNDLE)/packages.tar.xz: | stand-in-for-bundle

.PHONY: stand-in-for-bundle
stand-in-for-bundle: $(STAGE)/installed
	PATH="$(abspath $(STAGE)/bin):$$PATH" tests/stand_in/build.sh $(STAGE)/stand-in $(PYCUDA_OPTIMISATION)

# JAX brings all of these to a machine but setuptools, which only builds pycuda.
$(STAGE)/installed:
	$(GPU_PYTHON) -m venv $(STAGE)
	$(STAGE)/bin/python -m pip install --quiet --no-compile ml_dtypes numpy opt_einsum scipy setuptools
	touch $@

# The tests that compare with PyTorch are skipped without it.
oracle: .venv/oracle.installed

# The tests that run through IREE are skipped without it.
mlir: .venv/mlir.installed

# What the benchmarks compare with.
.PHONY: peers
peers: .venv/bench.installed

# mypy and import-linter cannot follow an editable install's mapping of folders, so they check a
# built copy.
lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/python -m pip install --quiet --no-deps --target build/typed .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p einsmith
	cd build/typed && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

bench: .venv/bench.installed
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/race.py --small
	$(BIN)/python benchmarks/training.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
