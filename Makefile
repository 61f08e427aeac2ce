PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/product
	$(BIN)/torchmend diff fixtures/legacy

test: .venv/tools
	$(BIN)/pytest -n auto

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/product
	$(BIN)/python docs/generate.py

.venv/product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/tools: .venv/product
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
