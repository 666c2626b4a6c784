"""Graphs that grow a node at a time."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradwire as gw
from gradwire_engine.core.errors import GraphError
from gradwire_engine.graph.append_only_map import AppendOnlyMap
from gradwire_engine.graph.graph import Graph
from gradwire_server.protocol.messages import NewNodes
from gradwire_server.protocol.params import SkipParams
from gradwire_server.routes.endpoints.sessions import add_nodes
from gradwire_server.sessions.preconditions import UNCONDITIONAL
from support.graphs import CLIMB, COUNTER, formulas, node
from support.server import serving


def lines_run(call):
    """A measure of work that load on the machine does not change."""

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    lines, before = 0, sys.gettrace()
    sys.settrace(count)
    try:
        call()
    finally:
        sys.settrace(before)
    return lines


def nodes_for(k):
    return [
        node(f"p{k}", "parameter", value=[k, 1]),
        node(f"x{k}", "input", shape=[f"n{k}"], column="X"),
        node(f"fc{k}", "Linear", f"p{k}", out_features=1),
        node(f"loop{k}", "scan", carry={"h": 1.0}, length=2, next={"h": "g"}, body=formulas(g=f"h * sum(fc{k})")),
    ]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 400)), max_size=12))
def test_an_append_only_map_is_a_dictionary_that_no_later_one_changes(steps):
    versions = [(AppendOnlyMap(), {})]
    for number, (back, count) in enumerate(steps):
        mapping, plain = versions[max(0, len(versions) - 1 - back)]
        entries = {(number, k): k for k in range(count)}
        versions.append((mapping.with_entries(dict.fromkeys(plain, "taken") | entries), plain | entries))
    for mapping, plain in versions:
        assert (list(mapping.items()), len(mapping), "other" in mapping) == (list(plain.items()), len(plain), False)
        assert list(mapping.after(300).items()) == list(plain.items())[300:]


def test_extending_a_graph_leaves_it_as_it_was():
    base = Graph([node(f"p{k}", "parameter", value=k) for k in range(300)])
    with pytest.raises(GraphError):
        base.with_nodes([*nodes_for(1000), *formulas(bad="unknown")])
    left, right = base.with_nodes(nodes_for(1000)), base.with_nodes(formulas(p1000="p1"))
    assert (len(base.tensors), left.ops["p1000"], right.ops["p1000"]) == (300, "parameter", "formula")
    assert (left.extends(base), left.extends(right), base.extends(left)) == (True, False, False)
    with pytest.raises(GraphError, match="'p7' is taken"):
        left.with_nodes(formulas(p7="1"))


def test_neither_adding_nodes_nor_reopening_does_more_for_each_node_of_a_larger_session(tmp_path):
    def add(session, number):
        add_nodes(session, UNCONDITIONAL, NewNodes(nodes=nodes_for(number)), SkipParams())

    with serving(tmp_path) as api:
        api.session(COUNTER, CLIMB, id="s")
        session, adding, reopening = api.service.tenants["default"]["s"], [], []
        for start, stop in ((0, 40), (40, 160)):
            for k in range(start, stop - 1):
                add(session, k)
            adding.append(lines_run(lambda: add(session, stop - 1)))  # noqa: B023
            expected = api.at("s").checkpoint()
            session.unload()
            reopening.append(lines_run(session.load) / stop)
            assert api.at("s").checkpoint() == expected
    assert adding[1] < 1.1 * adding[0]
    assert reopening[1] < 1.1 * reopening[0]


def test_the_reply_describes_the_session_but_for_the_nodes_that_it_skips(open_session):
    session = open_session(COUNTER)
    for k in range(2):
        assert session("POST", "/nodes", nodes=nodes_for(k)) == session("GET")
    reply = session("POST", f"/nodes?skip={len(session('GET')['nodes']) - 1}", nodes=formulas(y="p0"))
    whole = session("GET")
    assert reply == whole | {"nodes": {name: whole["nodes"][name] for name in ("loop1.h", "y")}}
    assert session("POST", "/nodes", nodes=formulas(z="y")) == session("GET")


def test_the_client_does_no_more_for_a_node_of_a_larger_session_and_learns_of_others_nodes(client):
    x, work = gw.parameter("x", 1.0), []
    with client.session(x) as session:
        for count in (1, 200):
            session.add([gw.sin(x) for _ in range(count)])
            work.append(lines_run(lambda: session.add(gw.sin(x))))
        client.attach(session.id).add(formulas(theirs="2 * x"))
        session.add(y := gw.cos(x))
        assert session.forward(z := session["theirs"] * y)[z] == pytest.approx(2 * np.cos(1))
    assert work[1] < 1.2 * work[0]
