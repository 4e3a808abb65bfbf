PYTHON ?= python3

.PHONY: test venv

test: venv
	@.venv/bin/ruff check && .venv/bin/ruff format --check
	@.venv/bin/pytest

venv:
	@$(PYTHON) -m hack.envs
