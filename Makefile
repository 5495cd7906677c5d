PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin

# Something of each part of `ska`, with no KMS, PostgreSQL or root.
QUICK := $(addprefix tests/core/test_,agreement.py cli.py damage.py invites.py parsers.py \
		secrecy.py vectors.py) \
	$(addprefix tests/agent/test_,config.py etsi.py refresh.py skip.py) \
	tests/server/test_halt.py tests/formats/test_formats.py

.PHONY: demo install quick test lint lock

demo: .venv/base
	$(BIN)/ska demo

install: .venv/all

quick: .venv/all
	$(BIN)/python -m pytest $(QUICK) -k 'not cosmian and not postgres' $(ARGS)

# Many tests wait for processes and timers, so there are more workers than CI has cores.
test: .venv/all
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Needs uv.
lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.14 --upgrade \
		--no-header --no-annotate --quiet -o requirements.lock

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet -c requirements.lock -e .
	touch $@

.venv/all: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet -c requirements.lock -e '.[kit,oqs,pkcs11,postgres,dev]'
	touch $@ .venv/base
