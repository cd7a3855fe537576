PYTHON ?= python3
BIN := .venv/bin
LOOPBACK := $(if $(filter Darwin,$(shell uname -s)),lo0,lo)

.PHONY: demo lint test

# Extra options for the script go in ARGS: make demo ARGS="--steps 50"
demo: .venv
	GLOO_SOCKET_IFNAME=$(LOOPBACK) OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train.py $(ARGS)

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

.venv: .venv/installed

# The stamp is written last, so an interrupted set-up is resumed.
.venv/installed: pyproject.toml
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install torch==2.13.0
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
