PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin
TEST_TOOLS := hypothesis pandas polars psutil pytest pytest-timeout

.PHONY: serve test test-endurance test-peers test-dashboard test-cluster test-image test-versions test-long lint reference benchmark

serve: .venv/base
	$(BIN)/gradwire serve $(OPTIONS)

test: .venv/dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Fuzzing, repeated kills and a soak, each in its short form.
test-endurance: .venv/dev
	$(BIN)/pytest tests/endurance

# The tests that need other programs: PyTorch, JAX, Node, R, git, and a Chinese font.
test-peers: .venv/dev .venv/peers
	$(BIN)/pytest tests/peers

# The dashboard's tests, which need Chromium, curl and a Chinese font.
test-dashboard: .venv/dev .venv/peers
	$(BIN)/pytest tests/dashboard

# The tests that need PostgreSQL, nginx, Ray and docker compose. The first two runs repeat ordinary tests, on PostgreSQL
# and on a cluster.
test-cluster: .venv/dev .venv/peers .venv/cluster
	$(BIN)/pytest --postgres tests/server/test_store.py tests/server/test_retries.py tests/server/test_resuming.py tests/server/test_draws.py tests/server/test_lifecycle.py \
		tests/endurance/test_kills.py
	$(BIN)/pytest --cluster tests/server/test_sessions.py tests/server/test_jobs.py tests/server/test_wire.py tests/server/test_channel.py \
		tests/server/test_retries.py tests/server/test_checkpoints.py tests/server/test_lifecycle.py tests/server/test_watching.py \
		tests/client tests/dashboard/test_session.py tests/dashboard/test_fit.py
	$(BIN)/pytest tests/cluster

# Runs the Dockerfile's steps in a minimal Debian. This needs root, mmdebstrap and micromamba.
test-image: .venv/dev
	$(BIN)/pytest tests/image

# Runs the tests that touch the most libraries twice: with each library at its lower bound, and on the newest Python for
# which they all have wheels.
test-versions: .venv/oldest/ready .venv/newest/ready
	for versions in $(^D); do \
		NUMBA_CACHE_DIR=$$PWD/$$versions/kernels $$versions/bin/pytest -k 'not strict_type' tests/test_docs.py \
			tests/client/test_commands.py tests/server/test_access.py tests/server/test_channel.py tests/server/test_formats.py || exit; \
	done

# The endurance tests at full length.
test-long: .venv/dev
	$(BIN)/pytest --long -s tests/endurance

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Regenerates docs/ops.md.
reference: .venv/base
	$(BIN)/python docs/reference.py > docs/ops.md

benchmark: .venv/peers .venv/benchmarks .venv/nutpie/ready
	$(BIN)/python benchmarks/run.py $(OPTIONS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q client server engine
	touch $@

.venv/dev .venv/peers .venv/cluster .venv/benchmarks: .venv/%: .venv/base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv/nutpie/ready:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet nutpie pymc
	touch $@

.venv/oldest/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	grep -oE '[a-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(@D)/bounds.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/bounds.txt --editable . $(TEST_TOOLS)
	touch $@

.venv/newest/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --editable . $(TEST_TOOLS)
	touch $@
