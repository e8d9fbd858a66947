PYTHON ?= python3
# The versions that the register and spill checks were made with. `make test PINS=` takes the newest.
PINS ?= torch==2.13.0 "nvidia-cuda-nvrtc==13.0.*; sys_platform != 'darwin'"
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/ready
	$(BIN)/epifuse demo

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 12

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@
