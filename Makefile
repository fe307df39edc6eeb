PYTHON ?= python3
BIN := .venv/bin
PACKAGES := kernels schemas models operators storage streams offline cli

.PHONY: install demo test lint types

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/adloom demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not read the package mapping in pyproject.toml, so it gets a folder of links.
types: install
	mkdir -p .typing/adloom
	for name in $(PACKAGES); do ln -sfn ../../$$name .typing/adloom/$$name; done
	cd .typing && ../$(BIN)/mypy --config-file ../pyproject.toml $(PACKAGES:%=-p adloom.%)
