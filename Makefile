PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-peers test-cluster test-long lint reference benchmark

serve: .venv/base
	$(BIN)/gradwire serve $(OPTIONS)

test: .venv/dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The tests that need other programs: PyTorch, JAX, Chromium, Node and git.
test-peers: .venv/dev .venv/peers
	$(BIN)/pytest tests/peers

# The tests that need PostgreSQL, nginx, Ray and docker compose. The first two runs are the usual tests on other parts.
test-cluster: .venv/dev .venv/cluster
	$(BIN)/pytest --postgres tests/server/test_store.py tests/server/test_retries.py tests/server/test_resuming.py tests/endurance/test_kills.py
	$(BIN)/pytest --cluster tests/server/test_sessions.py tests/server/test_jobs.py tests/server/test_wire.py tests/server/test_channel.py \
		tests/server/test_retries.py tests/server/test_checkpoints.py tests/client
	$(BIN)/pytest tests/cluster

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

.venv/dev .venv/peers .venv/cluster: .venv/%: .venv/base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
