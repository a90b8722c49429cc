PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full test-large test-stand-in fuzz gpu oracle lint bench

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/test.installed
	$(BIN)/python -m pytest -n auto --dist worksteal

test-full: oracle test-stand-in
	$(BIN)/python -m pytest -n auto --full

test-large: .venv/test.installed
	$(BIN)/python -m pytest --large tests/large

# Each batch is 10 random programs and 100 mutated sources.
BATCHES ?= 0:1000
fuzz: .venv/test.installed oracle
	$(BIN)/python -m pytest -n auto tests/fuzz --fuzz $(BATCHES)

# Real pycuda, on a stand-in for the driver. It needs g++ and a CUDA toolkit, but no GPU.
test-stand-in: .venv/test.installed
	PATH="$(abspath $(BIN)):$$PATH" tests/stand_in/build.sh .venv/stand-in
	LD_LIBRARY_PATH=.venv/stand-in PYTHONPATH=.venv/stand-in:tests/stand_in \
		$(BIN)/python -m pytest -p plugin --gpu tests/backends/cuda/test_arrays.py tests/examples/test_tour.py

gpu: .venv/test.installed .venv/cuda.installed .venv/bench.installed
	$(BIN)/python -m pytest -n 8 --gpu --full
	$(BIN)/python benchmarks/race.py --gpu

# The tests that compare with PyTorch are skipped without it.
oracle: .venv/oracle.installed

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
