PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint model wheel-check

demo: .venv/.train
	$(BIN)/latentwatch demo

test: .venv/.dev
	$(BIN)/python -m compileall -q core training service cli
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/.dev
	$(BIN)/python -m tests.wheel_check

model: .venv/.train
	$(BIN)/latentwatch simulate -o .venv/pumps.parquet
	$(BIN)/latentwatch train .venv/pumps.parquet -o models/pumps.onnx

$(BIN)/python:
	$(PYTHON) -m venv .venv

# .venv/.train and .venv/.dev each mark an install with that extra.
.venv/.%: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable '.[train,$*]'
	touch $@
