"""A `sample` job's draws: they outlast a restart, a kill and a cancellation, and count against the session's memory."""

import httpx

from support.graphs import formulas, node
from support.server import ApiClient, ServerProcess, eventually, serving

NORMAL = [node("x", "parameter", value=[0] * 15), *formulas(lp="-sum(x^2)")]
SLOW = [
    node("x", "parameter", value=0),
    node("slow", "scan", carry={"h": "x"}, length=4000, body=formulas(g="h + sin(h) / 1e6"), next={"h": "g"}),
    *formulas(lp="-slow.h^2"),
]
REQUEST = {"kind": "sample", "log_density": "lp", "seed": 3}


def test_a_job_that_is_killed_gives_the_draws_of_one_that_was_not(tmp_path):
    request = REQUEST | {"chains": 2, "warmup": 100}
    with ServerProcess(tmp_path) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        session = ApiClient(http).session(SLOW)
        job = f"/jobs/{session('POST', '/jobs', **request, draws=10**6)['id']}"
        assert session.expect_error(409, "GET", f"{job}/draws")["code"] == "job_running"
        session("GET", f"{job}?wait=4")  # It saves after three seconds.
        server.kill()
        server.start()
        resumed_at = session("GET", job)["progress"]["steps"]
        assert resumed_at > 200
        eventually(lambda: session("GET", job)["progress"]["steps"] > resumed_at + 100, "the job to go on")
        cancelled = session("DELETE", job)["result"]
        assert "cancelled after" in cancelled["warnings"][-1]
        whole = session("POST", "/jobs?wait=60", **request, draws=cancelled["draws_per_chain"])
        assert session("GET", f"{job}/draws") == session("GET", f"/jobs/{whole['id']}/draws")


def test_draws_are_stored_and_count_until_they_are_deleted(tmp_path):
    with serving(tmp_path, max_session="1MiB") as api:
        session = api.session(NORMAL, id="s")
        job = f"/jobs/{session('POST', '/jobs?wait=60', **REQUEST)['id']}"
        draws = session("GET", f"{job}/draws")
    with serving(tmp_path, max_session="1MiB") as api:
        session = api.at("s")
        assert session("GET", f"{job}/draws?names=x") == draws
        assert session.expect_error(422, "GET", f"{job}/draws?names=y")["code"] == "unknown_node"
        assert session.expect_error(413, "POST", "/jobs", **REQUEST)["code"] == "too_large"
        session("DELETE", f"{job}/draws")
        assert session("POST", "/jobs?wait=60", **REQUEST)["result"] == session("GET", job)["result"]
    with serving(tmp_path) as api:
        assert api.at("s").expect_error(404, "GET", f"{job}/draws")["code"] == "no_draws"
