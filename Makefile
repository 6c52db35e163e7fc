BIN := .venv/bin
# uv finds or downloads the Python in .python-version. Without one on PATH, any Python 3 installs it.
UV := $(or $(shell command -v uv),.tools/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --constraints constraints.txt --editable

.PHONY: setup demo serve test lint bench constraints

setup: .venv/installed

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/python -m pip install --quiet --only-binary :all: uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	$(INSTALL) '.[dev]'
	$(BIN)/python -m compileall -q core api worker client
	$(BIN)/python -m heldout_worker.warming
	touch $@

demo: setup
	$(BIN)/heldout run examples/digits.json --test

serve: setup
	$(BIN)/heldout serve

# A file's tests share their runs, so they stay in one process.
test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(INSTALL) '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

# Pins the latest release of every dependency, for all platforms. The override lifts the guard
# against Python 3.15 in pyproject.toml, which a universal resolution cannot satisfy.
constraints: | $(UV)
	echo orjson | $(UV) pip compile --quiet --upgrade --universal --all-extras --no-header \
		--no-annotate --overrides - --output-file constraints.txt pyproject.toml
