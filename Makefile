# Name another interpreter with `make PYTHON=...`.
PYTHON ?= $(shell for p in python3 python3.15 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && echo $$p && break; done)
INSTALL := .venv/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable

.PHONY: quickstart test test-lowest lint

quickstart: .venv/.installed
	.venv/bin/dropout-decay calibrate quick --output-dir outputs/quick

# Files run side by side, the slow ones in tests/search/cluster first. Those wait much, so two cores take three processes.
PYTEST := -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)
# Idle threads must not spin on a shared core.
test test-lowest: export OMP_WAIT_POLICY = PASSIVE
test test-lowest: export OPENBLAS_NUM_THREADS = 1

test: .venv/.installed-dev
	.venv/bin/python $(PYTEST)

# Each lower bound in pyproject.toml becomes an exact version.
test-lowest: .venv/bin/pip
	.venv/bin/python -m venv --clear build/lowest
	grep -oE '"[A-Za-z0-9_-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' > build/lowest/pins.txt
	build/lowest/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint build/lowest/pins.txt --editable '.[dev]'
	build/lowest/bin/python $(PYTEST)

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
