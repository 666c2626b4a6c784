PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-peers test-long lint reference benchmark

serve: .venv/base
	$(BIN)/gradwire serve $(OPTIONS)

test: .venv/dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The tests that need other programs: PyTorch, JAX, Chromium, Node and git.
test-peers: .venv/dev .venv/peers
	$(BIN)/pytest tests/peers

test-long: .venv/dev
	$(BIN)/pytest --long -s tests/endurance

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/base
	$(BIN)/python docs/reference.py > docs/ops.md

benchmark: .venv/peers
	$(BIN)/python benchmarks/run.py $(OPTIONS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q client server engine
	touch $@

.venv/dev .venv/peers: .venv/%: .venv/base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
