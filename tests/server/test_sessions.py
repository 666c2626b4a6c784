from concurrent.futures import ThreadPoolExecutor

import pytest

from support.graphs import GRADIENT, REGRESSION, ROWS, assert_close, formulas, node

NOISY = [node("w", "parameter", value=[1] * 200), *formulas(y="dropout(w, p=0.25)", loss="sum(y)")]


def test_a_session_describes_itself(regression):
    info = regression("GET")
    assert (info["version"], info["steps"]) == (1, 0)
    assert info["nodes"]["p"] == {"op": "matmul", "shape": ["batch"], "dtype": "float64"}


def test_sessions_are_listed_in_pages_and_deleted(http, open_session):
    sessions = [open_session([], id=f"zz-{k}") for k in range(3)]
    assert http.post("/v1/sessions", json={"id": "zz-0"}).status_code == 409
    page = http.get("/v1/sessions?after=zz&limit=2").json()
    assert ([entry["id"] for entry in page["sessions"]], page["next"]) == (["zz-0", "zz-1"], "zz-1")
    sessions[2]("DELETE")
    assert http.get("/v1/sessions?after=zz-1").json() == {"sessions": []}
    assert sessions[2].expect_error(404, "GET")["code"] == "unknown_session"


def test_a_graph_grows_wholly_or_not_at_all(regression):
    problem = regression.expect_error(422, "POST", "/nodes", nodes=formulas(fine="2 * loss", bad="fien"))
    assert (problem["node"], "did you mean 'fine'" in problem["detail"]) == ("bad", True)
    assert regression("POST", "/nodes", nodes=formulas(fine="2 * loss"))["version"] == 2
    assert regression("POST", "/forward", outputs=["fine"], inputs=ROWS)["values"] == {"fine": 5}


def test_the_graph_comes_back_as_declared(open_session):
    nodes = [*REGRESSION, node("fc", "Linear", "x", out_features=2), node("c", "clip", "fc", max="Infinity")]
    session = open_session(nodes, dtype="float32", seed=5)
    session("PATCH", "/tensors", tensors={"w": [0, 0]})
    assert session("GET", "/graph") == {"nodes": nodes, "dtype": "float32", "seed": 5}
    assert "p: float32[batch] = matmul(x, w)\n" in session.send("GET", "/graph?format=text").text
    assert '"fc.weight" -> "fc";' in session.send("GET", "/graph?format=dot").text


def test_inputs_last_one_call_and_resident_tensors_stay(regression):
    regression("PATCH", "/tensors", tensors=ROWS)
    assert regression("POST", "/forward", outputs=["loss"], inputs={"w": [0, 0]})["values"] == {"loss": 1}
    assert regression("POST", "/backward", of="loss") == {"values": {"loss": 2.5}, "gradients": {"w": GRADIENT}}
    assert regression("GET", "/tensors?names=t,w")["tensors"] == {"t": [1, 1], "w": [2, -1]}


def test_gradients_of_any_node_by_any_node(regression):
    reply = regression("POST", "/backward", of="p", wrt=["p", "x", "t"], cotangent=[1, 10], inputs={"x": ROWS["x"]})
    assert reply["gradients"] == {"p": [1, 10], "x": [[2, -1], [20, -10]], "t": [0, 0]}


@pytest.mark.parametrize(
    ("route", "body", "at_fault", "words"),
    [
        ("/forward", {"outputs": ["loss"], "inputs": {"x": ROWS["x"]}}, "t", "has no value"),
        ("/forward", {"outputs": ["loss"], "inputs": ROWS | {"t": [1, 2, 3]}}, "t", "makes batch 3"),
        ("/forward", {"outputs": ["p"], "inputs": {"x": [1, 2, 3]}}, "x", "expected shape [batch, 2], got [3]"),
        ("/forward", {"outputs": ["loss"], "inputs": ROWS | {"p": [[1]]}}, "p", "expected shape [batch]"),
        ("/forward", {"outputs": ["los"]}, "los", "did you mean 'loss'"),
        ("/forward", {"output": ["loss"]}, None, "did you mean 'outputs'"),
        ("/forward", {"outputs": None}, None, "outputs: expected a list, got None"),
        ("/backward", {"of": "p", "inputs": ROWS}, "p", "needs a cotangent"),
        ("/backward", {"of": "p", "cotangent": [1, 2, 3], "inputs": ROWS}, "p", "shape [2], got [3]"),
        ("/backward", {"of": "p", "wrt": ["loss"], "cotangent": 1, "inputs": ROWS}, "loss", "not computed from it"),
        ("/step", {"loss": "loss", "inputs": ROWS}, None, "no optimizer"),
    ],
)
def test_a_wrong_call_is_explained(regression, route, body, at_fault, words):
    problem = regression.expect_error(422, "POST", route, **body)
    assert problem.get("node") == at_fault
    assert words in problem["detail"]


def test_an_assignment_happens_wholly_or_not_at_all(regression):
    assert regression.expect_error(422, "PATCH", "/tensors", tensors={"w": [9, 9], "t": [[1]]})["node"] == "t"


@pytest.mark.parametrize("label", [3, -1, 2**62])
def test_an_index_out_of_range_changes_nothing(open_session, label):
    session = open_session(
        [
            node("z", "parameter", value=[1, 2, 3]),
            node("t", "input", dtype="int64"),
            node("loss", "cross_entropy", "z", "t"),
        ]
    )
    session("PUT", "/optimizer", kind="adam")
    problem = session.expect_error(422, "POST", "/step", loss="loss", inputs={"t": label})
    assert (problem["node"], problem["code"], str(label) in problem["detail"]) == ("loss", "index_out_of_range", True)


def test_a_tape_fixes_parameters_inputs_and_draws(open_session):
    session = open_session([*NOISY, node("k", "input", value=1), *formulas(z="k * y^2 / 2")])
    kept = session("POST", "/forward", outputs=["y"], inputs={"k": 0.75}, training=True, keep=True)
    session("PUT", "/optimizer", kind="sgd", lr=1)
    session("POST", "/step", loss="loss")
    for _ in range(2):
        reply = session("POST", "/backward", of="z", cotangent=1, tape=kept["tape"])
        assert_close(reply["gradients"]["w"], kept["values"]["y"])
    assert session.expect_error(404, "POST", "/backward", of="loss", tape="gone")["code"] == "unknown_tape"


def test_draws_follow_the_seeds(open_session):
    def drawn(session, route, **body):
        return session("POST", route, outputs=["y"], **body)["values"]["y"]

    first, same, other = (open_session(NOISY, seed=seed) for seed in (1, 1, 2))
    assert drawn(first, "/forward") == [1] * 200
    assert drawn(first, "/forward", training=True) != drawn(first, "/forward", training=True)
    assert drawn(first, "/forward", training=True, seed=3) == drawn(
        other, "/backward", of="loss", training=True, seed=3
    )
    runs = []
    for session in (first, same, other):
        session("PUT", "/optimizer", kind="sgd", lr=0)
        runs.append([drawn(session, "/step", loss="loss") for _ in range(2)])
        runs[-1] += [drawn(session, "/backward", of="loss", accumulate=True) for _ in range(2)]
    assert runs[0] == runs[1] != runs[2]
    assert len(set(map(tuple, runs[0]))) == 4


def test_gradients_accumulate_until_a_step_or_a_clearing(regression):
    regression("PUT", "/optimizer", kind="sgd", lr=0.5)
    for _ in range(2):
        regression("POST", "/backward", of="loss", inputs=ROWS, accumulate=True)
    assert regression("GET", "/gradients")["gradients"] == {"w": [-2, -12]}
    assert regression("POST", "/step")["gradient_norm"] == 148**0.5
    assert regression("GET", "/tensors")["tensors"] == {"w": [3, 5]}
    regression("POST", "/backward", of="loss", inputs=ROWS, accumulate=True)
    regression("DELETE", "/gradients")
    assert regression.expect_error(422, "POST", "/step")["code"] == "no_gradients"
    assert regression("POST", "/step", gradients={"w": [2, 2]})["steps"] == 2
    assert regression("GET", "/tensors")["tensors"] == {"w": [2, 4]}


def test_a_stand_in_gives_the_gradient_and_the_resident_parameter_moves(regression):
    regression("PUT", "/optimizer", kind="sgd", lr=1)
    regression("POST", "/step", loss="loss", inputs=ROWS | {"w": [0, 0]})
    assert regression("GET", "/tensors")["tensors"] == {"w": [4, 2]}


@pytest.mark.parametrize(("x", "at_fault"), [(-2, "loss"), (-1, "w")])
def test_a_step_that_is_not_finite_changes_nothing(open_session, x, at_fault):
    session = open_session([node("w", "parameter", value=1), node("x", "input"), *formulas(loss="sqrt(w + x)")])
    session("PUT", "/optimizer", kind="adam", lr=0.5)
    problem = session.expect_error(422, "POST", "/step", loss="loss", inputs={"x": x})
    assert (problem["code"], problem["node"]) == ("non_finite", at_fault)
    session("POST", "/step", loss="loss", inputs={"x": 3})
    assert session("GET", "/tensors")["tensors"]["w"] == pytest.approx(0.5)  # Adam's first step is one rate long


def test_racing_steps_all_count_and_reads_see_whole_ones(open_session):
    session = open_session(
        [
            node("w", "parameter", shape=[50_000], init={"kind": "zeros"}),
            *formulas(loss="-sum(w)", spread="max(w) - min(w)"),
        ]
    )
    session("PUT", "/optimizer", kind="sgd", lr=1)

    def step_and_read(_):
        return session("POST", "/step", loss="loss")["steps"], session("POST", "/forward", outputs=["spread"])[
            "values"
        ]["spread"]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(step_and_read, range(120))) == [(k + 1, 0) for k in range(120)]


def test_an_unused_parameter_does_not_decay_through_accumulation(open_session):
    session = open_session([node("a", "parameter", value=1), node("b", "parameter", value=1), *formulas(loss="a^2")])
    session("PUT", "/optimizer", kind="sgd", lr=0.25, weight_decay=1)
    assert session("POST", "/backward", of="loss", accumulate=True)["gradients"] == {"a": 2, "b": 0}
    session("POST", "/step")
    assert session("GET", "/tensors")["tensors"] == {"a": 0.25, "b": 1}


@pytest.mark.parametrize(
    ("dtype", "optimizer", "gradient", "moved"),
    [
        ("float64", {"kind": "sgd", "lr": 1, "clip_value": 1}, 1e200, 0),
        ("float32", {"kind": "adam", "eps": 0}, 0, 1),
        ("float32", {"kind": "adam"}, 1e25, None),
        ("float32", {"kind": "sgd", "lr": 1e10, "weight_decay": 1e30}, 1, None),
        ("float64", {"kind": "sgd", "schedule": {"kind": "formula", "expr": "step - 1"}}, 1, None),
    ],
)
def test_a_step_never_ruins_a_parameter(open_session, dtype, optimizer, gradient, moved):
    session = open_session([node("w", "parameter", value=1)], dtype=dtype)
    session("PUT", "/optimizer", **optimizer)
    reply = session.send("POST", "/step", gradients={"w": gradient})
    assert reply.json().get("code") == ("non_finite" if moved is None else None)
    assert session("GET", "/tensors")["tensors"] == {"w": 1 if moved is None else moved}


def test_summaries_leave_out_what_is_not_finite(open_session):
    values = {"w": [1e308, -1e308, "NaN", 0], "same": [2, 2], "none": []}
    summaries = open_session([node(name, "parameter", value=x) for name, x in values.items()])("GET", "/summaries")
    w, same, none = (summaries["summaries"][name] for name in values)
    assert (w["non_finite"], w["mean"], w["max"], w["histogram"][::12], w["histogram"][-1]) == (1, 0, 1e308, [1, 1], 1)
    assert (same["std"], same["histogram"], none["histogram"]) == (0, [2], [])
