"""A model in service: further optimizers, replaced nodes, restoring, rows, and arrays that sessions share."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from gradwire_server.protocol.codecs import CSV, SAFETENSORS
from support.graphs import assert_close, formulas, node
from support.server import ApiClient, serving

PAIR = [node("body.a", "parameter", value=0), node("head.b", "parameter", value=0), *formulas(loss="body.a + head.b")]
LARGE = np.arange(40_000.0).reshape(-1, 4)
TABLE = [
    node("table", "parameter", value=LARGE.tolist(), sparse=True),
    node("base", "parameter", shape=[50_000], init={"kind": "normal"}, requires_grad=False),
    node("ids", "input", shape=["n"], dtype="int64", value=[1, 2]),
    node("t", "input", shape=["n"], value=[0, 0]),
    *formulas(loss="sum((embedding(ids, table)[:, 0] - t)^2) + base[0]"),
]
KEY = {"Idempotency-Key": "once"}


@pytest.fixture
def api(http):
    return ApiClient(http)


def values(session, names=""):
    return session("GET", f"/tensors{names and '?names='}{names}")["tensors"]


def test_groups_overlap_and_a_new_rate_keeps_the_state(api):
    groups = [{"parameters": "*", "momentum": 0.5}, {"parameters": ["head.*"], "lr": 10}]
    session = api.session(PAIR, {"kind": "sgd", "lr": 1, "groups": groups})
    session("POST", "/step", loss="loss")
    session("PUT", "/optimizer", kind="sgd", lr=1, groups=[groups[0], groups[1] | {"lr": 100}])
    session("POST", "/jobs?wait=60", kind="train", loss="loss", steps=1)
    assert values(session) == {"body.a": -2.5, "head.b": -160}
    assert (
        list(session("POST", "/backward", of="loss", wrt="h*")["gradients"])
        == list(values(session, "h*"))
        == ["head.b"]
    )
    for group, words in [
        ({"lr": 1}, "missing"),
        ({"parameters": "tail.*"}, "matches"),
        ({"parameters": "*", "momentun": 1}, "'momentum'"),
    ]:
        assert words in session.expect_error(422, "PUT", "/optimizer", kind="sgd", groups=[group])["detail"]


def test_each_optimizer_has_its_own_state_and_schedule(tmp_path):
    fading = {"kind": "sgd", "lr": 1, "schedule": {"kind": "multiplicative", "expr": "0.5"}, "parameters": ["head.*"]}
    with serving(tmp_path) as api:
        session = api.session(PAIR, fading | {"momentum": 0.5, "parameters": ["body.a"]}, id="s")
        session("PUT", "/optimizers/head", **fading)
        session("POST", "/backward", of="loss", accumulate=True)
        session("POST", "/step", optimizer="head")
        session("POST", "/step")
        session("POST", "/jobs?wait=60", kind="train", loss="loss", steps=2, optimizer="head")
    with serving(tmp_path) as api:
        session = api.at("s")
        for name in (None, "head"):
            session("POST", "/step", loss="loss", optimizer=name)
        assert values(session) == {"body.a": -1.75, "head.b": -1.875}
        session("DELETE", "/optimizers/head")
        assert session.expect_error(422, "POST", "/step", loss="loss", optimizer="head")["code"] == "unknown_optimizer"


def test_a_call_may_bring_values_for_computed_nodes(api):
    nodes = [
        node("x", "input", shape=["n"]),
        node("s", "topk", "x", k=1),
        *formulas(h="3 * x", g="h + 1", y="sum(g^2)"),
    ]
    session = api.session([*nodes, *formulas(z="s.0 + s.1")])
    reply = session("POST", "/backward", of="y", wrt="g", inputs={"g": [[1, 2], [3, 4]]}, batch=["g"])
    assert reply == {"values": {"y": [5, 25]}, "gradients": {"g": [[2, 4], [6, 8]]}}
    assert session("POST", "/forward", outputs="z", inputs={"x": [1, 9], "s.0": [4]})["values"] == {"z": [5]}
    assert "'h'" in session.expect_error(422, "POST", "/backward", of="y", wrt="h", inputs={"g": [1]})["detail"]
    assert session.expect_error(422, "PATCH", "/tensors", tensors={"g": [1]})["code"] == "not_assignable"


def restore_an_extended_fork(api, session):
    fork = api.at(session("POST", "/fork")["id"])
    fork("POST", "/step", loss="loss")
    fork("POST", "/nodes", nodes=formulas(twice="2 * loss"))
    expected, body = fork.checkpoint(), {"from": fork("GET")["id"]}
    reply = session("POST", "/restore", KEY, **body)
    fork("DELETE")
    assert session("POST", "/restore", KEY, **body) == reply
    assert session.checkpoint() == expected


def restore_a_smaller_checkpoint(api, session):
    content = api.session(PAIR, dtype="float32").checkpoint()
    reply = session.http.post(f"{session.path}/restore", content=content, headers={"Content-Type": SAFETENSORS})
    assert (reply.json(), session.checkpoint()) == (session("GET"), content)


def declare_another_value(api, session):
    before = values(session, "table")
    session(
        "PUT", "/nodes", nodes=[node("table", "parameter", value=(-LARGE).tolist()), *formulas(later="2 * base[1]")]
    )
    assert values(session, "table") == before


def change_a_shape(api, session):
    assert (
        "lost its value" in session("PUT", "/nodes", nodes=[node("table", "parameter", value=[[7]] * 3)])["warnings"][0]
    )
    assert session("POST", "/step", loss="loss")["values"]["loss"] == pytest.approx(
        98 + values(session, "base")["base"][0]
    )


def delete_nodes(api, session):
    assert "'loss'" in session.expect_error(422, "DELETE", "/nodes/table")["detail"]
    for name in ("later", "loss", "table"):
        info = session("DELETE", f"/nodes/{name}")
    assert list(info["nodes"]) == ["base", "ids", "t"]


def erase_a_row(api, session):
    session("PATCH", "/tensors", tensors={"table": {"rows": [1], "values": 0}})
    session("POST", "/step", loss="loss")  # The row's gradient is 0 now, so only momentum could move it.
    assert values(session, "table&rows=1,3") == {"table": [[0] * 4, LARGE[3].tolist()]}
    session.expect_error(422, "PATCH", "/tensors", tensors={"table": {"rows": [10**6], "values": 0}})


def append_and_assign(api, session):
    assert "together" in session.expect_error(422, "POST", "/append", tensors={"t": [5]})["detail"]
    for _ in range(2):
        session("POST", "/append", KEY, tensors={"t": [5], "ids": [3]})
    session.http.post(f"{session.path}/append", content="ids,t\n4,6\n", headers={"Content-Type": CSV})
    session("POST", "/assign", **{"from": {"t": "later"}}, inputs={"ids": [1, 2, 3, 4]})
    assert values(session, "ids,t") == {"ids": [1, 2, 3, 4], "t": [1, 2, 8, 10]}
    assert session.expect_error(422, "POST", "/assign", **{"from": {"t": "later"}}, inputs={"t": ["NaN"] * 4})


@pytest.mark.parametrize(
    "change",
    [
        restore_an_extended_fork,
        restore_a_smaller_checkpoint,
        declare_another_value,
        change_a_shape,
        delete_nodes,
        erase_a_row,
        append_and_assign,
    ],
)
def test_a_change_is_stored(change, tmp_path):
    with serving(tmp_path) as api:
        session = api.session(TABLE, {"kind": "adam"}, id="s")
        session("POST", "/step", loss="loss")
        session("POST", "/nodes", nodes=formulas(later="t + ids"))
        change(api, session)
        expected = session("GET"), session.checkpoint()
    with serving(tmp_path) as api:
        assert (api.at("s")("GET"), api.at("s").checkpoint()) == expected


def test_what_an_optimizer_or_a_publication_needs_stays(api):
    session = api.session(PAIR, {"kind": "sgd", "parameters": ["head.b"]})
    frozen = node("head.b", "parameter", value=0, requires_grad=False)
    assert "optimizer lists it" in session.expect_error(422, "PUT", "/nodes", nodes=[frozen])["detail"]
    session("PUT", "/models/lifecycle", inputs=["body.a"], outputs=["loss"])
    assert session.expect_error(422, "DELETE", "/nodes/loss")["code"] == "in_use"
    session("DELETE")


def test_a_checkpoint_that_is_sent_as_tensors_points_to_restore(api):
    session = api.session(PAIR, {"kind": "adam"})
    session("POST", "/step", loss="loss")
    reply = session.http.patch(
        f"{session.path}/tensors", content=session.checkpoint(), headers={"Content-Type": SAFETENSORS}
    )
    assert "use restore" in reply.json()["warnings"][0]


def test_forks_outlive_the_session_whose_arrays_they_share(tmp_path):
    with serving(tmp_path) as api:
        first = api.session(TABLE, {"kind": "sgd"})
        for name in "ab":
            api.at(first("POST", "/fork", id=name)["id"])("POST", "/step", loss="loss")
        expected = api.at("b").checkpoint()
        first("DELETE")
        api.at("a")("DELETE")
    with serving(tmp_path) as api:
        assert api.at("b").checkpoint() == expected


@pytest.mark.sqlite
def test_a_shared_array_is_stored_once_and_goes_with_its_last_user(tmp_path):
    def stored_bytes():
        with closing(sqlite3.connect(tmp_path / "gradwire.sqlite")) as connection:
            return connection.execute("SELECT total(length(data)) FROM pieces").fetchone()[0]

    with serving(tmp_path) as api:
        first = api.session(TABLE)
        alone = stored_bytes()
        forks = [api.at(first("POST", "/fork")["id"]) for _ in range(5)]
        assert 700_000 < alone < stored_bytes() < alone + 20_000
        forks[0]("PATCH", "/tensors", tensors={"base": [1] * 50_000})
        forks[0]("PATCH", "/tensors", tensors={"base": [2] * 50_000})
        assert stored_bytes() < alone + 420_000
        for session in (first, *forks):
            session("DELETE")
        assert stored_bytes() < 1000


@pytest.mark.sqlite
def test_a_damaged_shared_array_is_mended_by_the_next_session_that_has_it(tmp_path):
    with serving(tmp_path) as api:
        expected = api.session(TABLE, id="old").checkpoint()
    with closing(sqlite3.connect(tmp_path / "gradwire.sqlite")) as connection, connection:
        connection.execute("UPDATE pieces SET data = zeroblob(length(data)) WHERE session LIKE '/%'")
    with serving(tmp_path) as api:
        assert api.at("old").expect_error(503, "GET")["code"] == "damaged"
        api.session(TABLE, id="new")
    with serving(tmp_path) as api:
        assert api.at("old").checkpoint() == api.at("new").checkpoint() == expected


def test_layers_take_an_init_and_can_be_frozen(api):
    ids = node("ids", "input", dtype="int64", value=[0, 1])
    layers = [
        node("e", "Embedding", "ids", num_embeddings=3, embedding_dim=2, padding_idx=0, init={"kind": "ones"}),
        node("a", "Linear", "e", out_features=2, init={"kind": "eye"}, requires_grad=False),
        node("b", "Linear", "a", out_features=1, init={"bias": {"kind": "zeros"}}),
    ]
    session = api.session([ids, *layers])
    found, gradients = values(session), session("POST", "/backward", of="b", cotangent=1)["gradients"]
    assert (found["e.weight"], found["a.weight"], found["b.bias"]) == ([[0, 0], [1, 1], [1, 1]], [[1, 0], [0, 1]], [0])
    assert list(gradients) == ["e.weight", "b.weight", "b.bias"]
    assert_close(gradients["e.weight"], [[0, 0], found["b.weight"][0], [0, 0]])


@pytest.mark.parametrize(
    ("route", "fields"), [("forward", {"outputs": "y"}), ("backward", {"of": "y"}), ("step", {"loss": "y"})]
)
def test_a_profile_has_each_node_that_ran(api, route, fields):
    nodes = [node("a", "parameter", value=[1, 2]), node("far", "constant", value=9, dtype="int64")]
    nodes += formulas(
        h="sin(a) * 2", never="a[far]", slope="grad(h, a)", y="cond(a[0] > 0, sum(h * slope), never)", no="a"
    )
    reply = api.session(nodes, {"kind": "sgd"})("POST", f"/{route}", **fields, profile=True)
    assert sorted(reply["profile"]) == ["h", "slope", "y"]
    assert min(reply["profile"].values()) > 0
