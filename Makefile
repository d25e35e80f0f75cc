PYTHON ?= python3
VENV ?= .venv
# Without an NVIDIA driver or a Slurm cluster, PyTorch's CPU build spares 5 GB. Empty turns this off.
CPU_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: report test test-quick test-library test-notebooks lint lab notebooks reference

report: $(READY)  ## The published study. Options: make report ARGS="--profile quick"
	$(BIN)/stablib run $(ARGS)

test: test-library test-notebooks

test-quick: $(READY)  ## For daily work: no notebooks, and no slow tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m "not slow"

test-library: $(READY)
	$(BIN)/pytest -q --ignore tests/report

test-notebooks: $(READY)  ## From an empty store, against their committed outputs
	$(BIN)/pytest -q --nbval notebooks/0[0-689]*.ipynb notebooks/1*.ipynb
	$(BIN)/pytest -q tests/report

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lab: $(READY)  ## Open the notebooks in JupyterLab
	$(BIN)/pip install --quiet --editable ".[lab]"
	$(BIN)/jupyter lab notebooks

notebooks: $(READY)  ## Rewrite the committed outputs and the published pages
	OMP_NUM_THREADS=1 $(BIN)/python tests/refresh_notebooks.py

reference: $(READY)  ## Rewrite docs/reference.md and the README's table of findings
	$(BIN)/python tests/write_reference.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	@if [ "$$(uname)" = Linux ] && [ -n "$(CPU_INDEX)" ] && [ ! -e /dev/nvidiactl ] && \
	    ! command -v nvidia-smi >/dev/null && ! command -v sbatch >/dev/null; then \
	    $(BIN)/pip install --quiet --retries 0 --timeout 10 --no-deps --index-url $(CPU_INDEX) \
	        "torch>=2.9" torchvision 2>/dev/null || \
	    echo "PyTorch's CPU build is out of reach, so its default build will be installed."; \
	fi
	$(BIN)/pip install --editable ".[dev]"
	touch $@
