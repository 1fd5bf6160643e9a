PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(wildcard src/weightsmith/weights/kernels/c/*)

.PHONY: test test-extras demo docs format constraints

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q

# timm and OpenCLIP need torchvision, and that needs a torch of its own: about 6 GB.
test-extras:
	test -x .venv-extras/bin/python || $(PYTHON) -m venv .venv-extras
	.venv-extras/bin/python -m pip install --quiet --editable ".[vision,lm-eval,modelscope]" hypothesis lightning pytest
	.venv-extras/bin/pytest -q tests/extras

demo: .venv/installed
	$(BIN)/weightsmith demo

docs: .venv/installed
	$(BIN)/python docs/generate_methods.py > docs/methods.md
	$(BIN)/weightsmith list --schema > src/weightsmith/training/config.schema.json

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

.venv/installed: pyproject.toml setup.py constraints.txt $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@# The build goes on without kernels that fail to compile, so old ones must not remain.
	rm -f src/weightsmith/weights/kernels/_native.*
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Pins whatever is installed now. A local label such as +cpu exists on only some indexes.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
