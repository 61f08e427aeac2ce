PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs

# On a copy, since in place the other fixtures of this repository would count as evidence.
demo: .venv/product
	folder=$$(mktemp -d) && cp fixtures/legacy/*.py "$$folder" && cd "$$folder" && \
	"$(abspath $(BIN))/torchmend" diff; status=$$?; rm -r "$$folder"; exit $$status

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
