# Name another interpreter with `make PYTHON=...`.
PYTHON ?= $(shell for p in python3 python3.15 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && echo $$p && break; done)
INSTALL := .venv/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable

.PHONY: quickstart test lint

quickstart: .venv/.installed
	.venv/bin/dropout-decay calibrate quick --output-dir outputs/quick

# Files run side by side, the slow ones in tests/search/cluster first. Idle OpenMP threads must not spin on a shared core.
test: .venv/.installed-dev
	OMP_WAIT_POLICY=PASSIVE .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

.venv/bin/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.15 or later is needed, and none is on the path." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/pip
	@echo "Installing into .venv; the first time, PyTorch can take some minutes."
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | .venv/bin/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.installed
