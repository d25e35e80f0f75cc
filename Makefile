PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: report test test-library test-notebooks lint lab notebooks

report: $(READY)  ## Run the six notebooks. Options: make report ARGS="--profile cpu"
	$(BIN)/stablib run $(ARGS)

test: test-library test-notebooks

test-library: $(READY)
	$(BIN)/pytest -q

test-notebooks: $(READY)  ## From an empty store, against their committed outputs
	$(BIN)/pytest -q --nbval notebooks/0[1-6]*.ipynb

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lab: $(READY)  ## Open the notebooks in JupyterLab
	$(BIN)/pip install --quiet --editable ".[lab]"
	$(BIN)/jupyter lab notebooks

notebooks: $(READY)  ## Rewrite the committed outputs, from an empty store
	OMP_NUM_THREADS=1 $(BIN)/python tests/refresh_notebooks.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
