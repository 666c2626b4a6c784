import pytest

from support.graphs import REGRESSION


class Calls:
    """JSON calls to one session."""

    def __init__(self, http, path):
        self.http, self.path = http, path

    def send(self, method, route="", /, **body):
        return self.http.request(method, self.path + route, json=body or None)

    def __call__(self, method, route="", /, **body):
        reply = self.send(method, route, **body)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def refusal(self, status, method, route="", /, **body):
        """The problem document. The call must have changed nothing."""
        before = self.send("GET", "/tensors").content
        reply = self.send(method, route, **body)
        assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), reply.text
        assert self.send("GET", "/tensors").content == before
        return reply.json()


@pytest.fixture
def open_session(http):
    opened = []

    def open_on(nodes, **settings):
        reply = http.post("/v1/sessions", json={"nodes": nodes, **settings})
        assert reply.status_code == 201, reply.text
        opened.append(f"/v1/sessions/{reply.json()['id']}")
        return Calls(http, opened[-1])

    yield open_on
    for path in opened:
        http.delete(path)


@pytest.fixture
def regression(open_session):
    return open_session(REGRESSION)
