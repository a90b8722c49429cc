PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test oracle lint bench

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/test.installed
	$(BIN)/python -m pytest -n auto

# The tests that compare with PyTorch are skipped without it.
oracle: .venv/oracle.installed

# mypy cannot follow an editable install's mapping of folders, so it checks a built copy.
lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/python -m pip install --quiet --no-deps --target build/typed .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p einsmith

bench: .venv/bench.installed
	$(BIN)/python benchmarks/race.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
