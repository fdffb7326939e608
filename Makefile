PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/shardwise train examples/quickstart.yaml $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[parquet]'
	touch $@

# NIXL runs on a CPU, but its dependencies would bring in CUDA.
.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[parquet,dev]'
	$(INSTALL) --no-deps nixl nixl-cu12
	touch $@
