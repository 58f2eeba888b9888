# `make serve MODEL=... FLAGS="--ffn 2"` serves another model, or passes flags to `afd serve`.
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PYTHON ?= python3
# `make test VLLM=0.36.0` uses that version of vLLM, with an environment and pins of its own.
VLLM ?= 0.26.0
SUFFIX := $(if $(filter-out 0.26.0,$(VLLM)),-$(VLLM))
VENV := .venv$(SUFFIX)
PINS := constraints$(SUFFIX).txt
BIN := $(VENV)/bin
UV := $(BIN)/uv
# Without bytecode, every vLLM process takes several times as long to start.
export UV_COMPILE_BYTECODE ?= 1
unexport PYTHONDONTWRITEBYTECODE
# More workers than cores, since many tests wait.
WORKERS ?= 4
# These folders import vLLM, which would cost every worker ten seconds.
WITH_VLLM := tests/backends tests/integration tests/quantised tests/vllm_plugin

.PHONY: serve install lint check check-core check-plugin test test-all parity e2e pins

serve: install
	exec $(BIN)/afd serve $(MODEL) $(FLAGS)

install: $(VENV)/.installed

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else \
		"afdserve needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(PINS):
	@echo "There are no pins for vLLM $(VLLM). Write them with: make pins VLLM=$(VLLM)" >&2; exit 1

$(VENV)/.installed: pyproject.toml $(PINS) | $(UV)
	$(UV) pip install --python $(VENV) -c $(PINS) -e '.[dev]'
	@touch $@

$(VENV)/.e2e: $(VENV)/.installed
	$(UV) pip install --python $(VENV) -c $(PINS) -e '.[dev,e2e]'
	@touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: install
	@$(MAKE) --no-print-directory --jobs 3 --output-sync lint check-core check-plugin

check-core: install
	$(BIN)/pytest -q -m 'not engine' -n $(WORKERS) --dist loadfile \
		$(addprefix --ignore ,tests/e2e $(WITH_VLLM))

check-plugin: install
	$(BIN)/pytest -q -m 'not engine' $(WITH_VLLM)

test: check
	$(BIN)/pytest -m engine --ignore tests/e2e
	AFD_E2E_BACKEND=cpu AFD_E2E_SIZE=mini $(BIN)/pytest --warm \
		'tests/e2e/models/granite_moe/test_granite_moe.py::test_granite_moe[afd-graph-dbo]'

test-all: $(VENV)/.e2e test
	$(BIN)/pytest -m slow --ignore tests/e2e

parity: install
	$(BIN)/pytest --warm tests/integration/test_parity.py -k test_one_rank_of_each_kind -m slow

e2e: $(VENV)/.e2e
	$(BIN)/pytest -m gate tests/e2e

pins: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --no-header --no-annotate --quiet \
		--python-version 3.11 --upgrade-package vllm==$(VLLM) -o $(PINS)
