PYTHON ?= python3
VLLM ?= 0.35.0
MEGATRON ?= 0.21.0
MEGATRON_ENV ?= .venv-megatron-$(MEGATRON)
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP) --constraint constraints.txt

# Without cached bytecode, each of the tests' processes would compile vLLM again.
unexport PYTHONDONTWRITEBYTECODE

# Tests run side by side, and OpenMP's idle threads would spin on the cores that the others need.
test test-all test-megatron-newest test-ray test-vllm test-vllm-all test-vllm-newer: export OMP_WAIT_POLICY = PASSIVE

.PHONY: demo demo-agent test test-all test-gpu test-kernels test-megatron-newest test-ray test-vllm test-vllm-all test-vllm-newer lint

demo: .venv/.installed
	$(BIN)/shardwise train examples/quickstart.yaml $(ARGS)

demo-agent: .venv/.installed
	$(BIN)/shardwise train examples/agent/sft.yaml
	$(BIN)/shardwise train examples/agent/rl.yaml $(ARGS)
	@echo "The same model, with the tool's answers shuffled:"
	$(BIN)/shardwise eval runs/agent agent.tools=examples/agent/shuffled.py:room

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/run/test_ray.py -m 'not all_pairs' $(ARGS)

test-all: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/run/test_ray.py $(ARGS)

test-ray: .venv/.installed-dev
	$(BIN)/pytest tests/run/test_ray.py $(ARGS)

test-gpu: .venv/.installed-dev
	$(BIN)/python -m pytest tests/gpu $(ARGS)
	$(BIN)/python benchmarks/gpu.py

# vLLM's environment is the one that has Triton.
test-kernels: .venv-vllm/.installed
	.venv-vllm/bin/pytest tests/kernels $(ARGS)

test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/pytest tests/vllm -m 'not all_pairs' $(ARGS)

test-vllm-all: .venv-vllm/.installed
	.venv-vllm/bin/pytest tests/vllm $(ARGS)

test-vllm-newer: .venv-vllm/.installed
	.venv-vllm/bin/python -m tests.vllm.newer $(VLLM) $(ARGS)

test-megatron-newest: $(MEGATRON_ENV)/.installed
	$(MEGATRON_ENV)/bin/python -m pytest $(shell find tests -name 'test_megatron*.py' -not -path 'tests/gpu/*' -not -path 'tests/vllm/*') $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[parquet]'
	touch $@

# NIXL runs on a CPU, but its dependencies would bring in CUDA. verl pins an older transformers.
.venv/.installed-dev: .venv/.installed tests/support/verl.txt | .venv/minio/bin/minio
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps nixl nixl-cu12
	$(BIN)/python $(PIP) --no-deps --upgrade --target .venv/verl --requirement tests/support/verl.txt
	touch $@

# The S3 server of the storage tests.
.venv/minio/bin/minio: | .venv/.installed
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --channel conda-forge minio-server=2025.01.20.14.49.07

.venv-vllm/.installed: tests/vllm/requirements.txt tests/vllm/wheel.txt | .venv/.installed-dev
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python $(PIP) --no-compile --no-deps --requirement tests/vllm/requirements.txt --editable .
	.venv-vllm/bin/python $(PIP) --no-compile --no-deps --require-hashes --requirement tests/vllm/wheel.txt
	.venv-vllm/bin/python $(PIP) --no-compile --no-deps --upgrade --target .venv-vllm/vision torchvision==0.28.0
	touch $@

# Megatron Core needs Python 3.12 from 0.17 on. conda-forge has that, and a build of torch for it without CUDA.
# It imports Triton, which a CUDA build would have brought.
$(MEGATRON_ENV)/.installed: pyproject.toml constraints.txt
	micromamba create --yes --quiet --prefix $(abspath $(MEGATRON_ENV)) --channel conda-forge python=3.12 pip 'pytorch=2.13.0=cpu_generic*'
	grep -E '^(hypothesis|peft|pytest|transformers)\b' constraints.txt > $(MEGATRON_ENV)/requirements.txt
	grep '^triton==' tests/vllm/requirements.txt >> $(MEGATRON_ENV)/requirements.txt
	$(MEGATRON_ENV)/bin/python $(PIP) --no-compile --requirement $(MEGATRON_ENV)/requirements.txt megatron-core==$(MEGATRON) --editable .
	touch $@
