import contextlib

import httpx
import hypothesis
import numpy as np
import pytest

import gradwire as gw
from support.server import ApiClient, ServerProcess, StoreBackend

pytest_plugins = ["support.watchdog"]

_LONG_TEST_SECONDS = 3 * 3600

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the endurance tests at full length")
    parser.addoption("--postgres", action="store_true", help="keep each data folder's sessions in PostgreSQL instead")
    parser.addoption("--cluster", action="store_true", help="make the shared server a cluster")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long"):
        for item in items:
            if "is_long" in item.fixturenames:
                item.add_marker(pytest.mark.timeout(_LONG_TEST_SECONDS))


@pytest.fixture(scope="session", autouse=True)
def _databases(request):
    with contextlib.ExitStack() as stack:
        if request.config.getoption("--postgres"):
            from support.postgres import Postgres

            StoreBackend.postgres = stack.enter_context(Postgres())
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("sqlite") and item.config.getoption("--postgres"):
        pytest.skip("the test is about SQLite's file")


@pytest.fixture(scope="session")
def is_long(request):
    return request.config.getoption("--long")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def url(request, tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("server"))
    if request.config.getoption("--cluster"):
        from support.cluster import Cluster

        server = Cluster(api_keys="")
    with server:
        yield server.url


@pytest.fixture(scope="session")
def http(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def api(http):
    return ApiClient(http)


@pytest.fixture(scope="session")
def client(url):
    with gw.connect(url) as connection:
        yield connection
