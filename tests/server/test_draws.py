"""A `sample` job's draws: they outlast a restart, and count against the session's memory."""

from support.graphs import formulas, node
from support.server import serving

NORMAL = [node("x", "parameter", value=[0] * 15), *formulas(lp="-sum(x^2)")]
REQUEST = {"kind": "sample", "log_density": "lp", "seed": 3}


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
