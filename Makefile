PYTHON ?= python3
BIN := .venv/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda12)

.PHONY: demo test lint

demo: .venv/.train
	$(BIN)/jaxops-train --out out/$(shell date +%Y%m%d-%H%M%S)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jaxops training

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*$(CUDA)]"
	touch $@
