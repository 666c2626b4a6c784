"""What a program that only watches needs: finding sessions, telling them apart, and reading parts of them."""

import re
import time

import pytest

from support.graphs import CLIMB, COUNTER, formulas, node
from support.server import assert_problem, eventually


def test_a_search_is_paged_in_both_directions(api):
    sessions = [api.session([], id=f"Paged.{k}") for k in range(5)]

    def page(after):
        found = api("GET", f"/v1/sessions?search=pAGED.&limit=2&after={after}")
        return [x["id"][-1] for x in found.pop("sessions")], found

    assert page("") == (["0", "1"], {"total": 5, "offset": 0, "next": "Paged.1"})
    assert page("Paged.1") == (["2", "3"], {"total": 5, "offset": 2, "next": "Paged.3", "previous": ""})
    assert page("Paged.3") == (["4"], {"total": 5, "offset": 4, "previous": "Paged.1"})
    assert page("z") == ([], {"total": 5, "offset": 5, "previous": "Paged.2"})
    for session in sessions:
        session("DELETE")


def test_a_session_that_is_made_again_has_a_later_time_of_opening(api):
    session = api.session(COUNTER, id="again.and.again")
    first = session("GET")["created"]
    assert first == pytest.approx(time.time(), abs=60)
    session("PATCH", "/tensors", tensors={"w": 1})
    assert (session("GET", "?skip=9")["nodes"], session("GET")["created"]) == ({}, first)
    session("DELETE")
    assert api.session(COUNTER, id="again.and.again")("GET")["created"] > first
    session("DELETE")


def test_only_a_read_that_says_so_leaves_the_ttl_running(api):
    used, watched = api.session(COUNTER, ttl=1), api.session(COUNTER, ttl=1)

    def is_gone():
        used("GET")
        return watched.send("GET", "/summaries?keep_alive=false").status_code == 404

    eventually(is_gone, "the watched session to expire")
    used("DELETE")


@pytest.mark.parametrize(
    "schedule",
    [None, {"kind": "cosine", "T_max": 5, "eta_min": 0.1}, {"kind": "multiplicative", "expr": "1 / (1 + step)"}],
)
def test_the_learning_rate_is_that_of_the_next_step(api, schedule):
    nodes = [node(name, "parameter", value=0) for name in "ab"] + formulas(loss="-a - b")
    session = api.session(nodes)
    session("PUT", "/optimizers/own", kind="sgd", lr=1, schedule=schedule, groups=[{"parameters": ["b"], "lr": 3}])
    for _ in range(3):
        before, rates = session("GET", "/tensors")["tensors"], session("GET", "/learning_rate?optimizer=own")
        session("POST", "/step", loss="loss", optimizer="own")
        after = session("GET", "/tensors")["tensors"]
        assert [after[name] - before[name] for name in "ab"] == pytest.approx([rates["lr"], *rates["groups"]])
    assert assert_problem(session.send("GET", "/learning_rate"), 422)["code"] == "no_optimizer"


def test_the_latest_job_has_a_name_and_the_list_says_which_converged(api):
    session = api.session([*COUNTER, *formulas(bowl="(w - 1)^2")], CLIMB)
    assert_problem(session.send("GET", "/jobs/latest"), 404)
    session("POST", "/jobs?wait=60", kind="minimize", loss="bowl")
    job = session("POST", "/jobs", kind="train", loss="loss", steps=10**12)["id"]
    assert session("DELETE", "/jobs/latest")["id"] == job
    assert [x.get("converged") for x in session("GET", "/jobs")["jobs"]] == [None, True]


def test_a_drawing_around_a_node_has_its_neighbours_and_marks_where_it_is_cut(api):
    chain = formulas(**{f"h{k + 1}": f"h{k} + shared" for k in range(100)})
    session = api.session([node("h0", "input"), node("shared", "parameter", value=1), *chain])
    source = session.send("GET", "/graph?format=dot&around=h50").text
    boxes = dict(re.findall(r'^  "(\w+)" \[(.*)', source, re.MULTILINE))
    assert {"h48", "h49", "h50", "h51", "h52", "shared"} < boxes.keys()
    assert len(boxes) == 16
    assert ("dashed" in boxes["shared"], "dashed" in boxes["h50"]) == (True, False)
    assert set(re.findall(r'"(\w+)" ->', source)) <= boxes.keys()
    assert assert_problem(session.send("GET", "/graph?format=dot&around=h500"), 422)["code"] == "unknown_node"
