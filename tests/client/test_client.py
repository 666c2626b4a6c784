"""The Python client against a real server: graphs, sessions, errors and retries."""

import asyncio
import copy
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest

import gradwire as gw
from gradwire_server.protocol.problems import QuotaError, stopping_error
from gradwire_server.routes.dispatch import Dispatcher
from support.graphs import COUNTER, GRADIENT, REGRESSION, ROWS, assert_close
from support.server import serving


def test_operators_arrays_and_gradients(client):
    x, a = gw.parameter("x", [1.0, 2.0, 3.0]), np.array([2.0, 0.5, 1.0])
    y = gw.sum(gw.where((x > 1) & ~(x == 3), a * x**2, 1 / x)) - x[np.array([0, 0])] @ abs(-x[1:])
    result = client.backward(y)
    assert_close(result.value, 1 + 2 + 1 / 3 - 5)
    assert_close(result.gradients[x], [-1 - 5, 2 - 1, -1 / 9 - 1])
    assert list(result.gradients) == ["x"]


def test_a_wrong_shape_raises_on_its_own_line():
    x = gw.input("x", ["batch", 3])
    with pytest.raises(gw.GraphError, match=r"matmul\(x\[batch, 3\], float64\[4, 2\]\).*3 and 4"):
        x @ np.ones((4, 2))
    with pytest.raises(gw.GraphError, match="did you mean 'axis'"):
        gw.sum(x, axsi=0)
    with pytest.raises(gw.GraphError, match="out_features"):
        gw.nn.Linear(0)
    with pytest.raises(gw.GraphError, match="no truth value"):
        bool(x > 0)
    assert gw.reshape(x, shape=[x.shape[0], 1, -1]).shape == ("batch", 1, 3)


def test_a_network_learns(client, rng, capsys):
    points = rng.standard_normal((500, 2))
    x, label = gw.input("x", ["batch", 2]), gw.input("label", ["batch"], dtype="int64")
    logits = gw.nn.Linear(2, name="out")(gw.tanh(gw.nn.Linear(16)(x)))
    loss = gw.cross_entropy(logits, label)
    with client.session(loss, dtype="float32") as session:
        session.assign({x: points, label: points.prod(1) > 0})
        result = session.train(loss, gw.optim.Adam(lr=0.03), epochs=40, batch_size=64, progress=True)
        accuracy = gw.mean(gw.argmax(logits, axis=1) == label)  # a node that the session has not seen
        assert session.forward(accuracy)[accuracy] > 0.95
        assert list(session.tensors()) == ["linear_1.weight", "linear_1.bias", "out.weight", "out.bias"]
    assert result.steps == 320
    assert "320/320" in capsys.readouterr().err
    with pytest.raises(gw.NotFoundError):
        session.describe()


def test_a_layer_that_is_called_twice_shares_its_parameters(client):
    layer, x = gw.nn.Linear(2, bias=False), gw.input("x", value=[1.0, 2.0])
    session = client.session(once := layer(x))
    session.assign({layer.parameters["weight"]: [[0, 2], [1, 0]]})
    twice = layer(once).named("twice")
    assert session.forward(twice)["twice"].tolist() == [2, 4]
    assert len(session.tensors()) == 1


def test_several_results(client):
    first, second = gw.split(gw.constant(np.arange(4)), sections=2)
    values = client.forward([first, second.named("rest")]).values
    assert (values[first].tolist(), values[second].tolist(), values[second].dtype) == ([0, 1], [2, 3], np.int64)


def test_json_nodes_and_attaching(client):
    assert client.backward("loss", nodes=REGRESSION, inputs=ROWS).gradients["w"].tolist() == GRADIENT
    session = client.attach(client.session(REGRESSION).id)
    assert session.id in [entry.id for entry in client.sessions()]
    penalised = session["loss"] + gw.sum(session["w"] ** 2)
    assert session.backward(penalised, inputs=ROWS).gradients["w"].tolist() == [3, -8]
    session.add({"name": "half", "expr": "loss / 2"})
    assert client.session(session.graph()["nodes"]).forward("half", inputs=ROWS)["half"] == 1.25
    assert "half: float64[] = loss / 2" in session.draw()


def test_tapes_accumulation_and_steps(client):
    session = client.session(REGRESSION)
    session.set_optimizer(gw.optim.SGD(lr=1), parameters=["w"])
    tape = session.forward("loss", inputs=ROWS, keep=True).tape
    session.backward("loss", tape=tape, accumulate=True)
    assert session.gradients()["w"].tolist() == GRADIENT
    assert session.step().steps == 1
    assert session.step("loss", inputs=ROWS).loss == (2**2 + 17**2) / 2


@pytest.mark.parametrize(
    "array", [np.ones((2, 2), "float16"), np.ones((2, 4), ">i2")[:, ::2], np.ones((2, 2)).T, [[1, True]] * 2]
)
def test_any_numeric_array_goes_in(client, array):
    x = gw.input("x", [2, 2])
    assert client.forward(x, inputs={x: array})[x].tolist() == [[1, 1], [1, 1]]


def test_errors_are_typed(client):
    session = client.session(REGRESSION)
    with pytest.raises(gw.GraphError) as raised:
        session.forward("loss", inputs={"x": ROWS["x"]})
    assert (raised.value.node, raised.value.code) == ("t", "missing_input")
    with pytest.raises(gw.NonFiniteError, match="training stopped at step"):
        session.train("loss", gw.optim.SGD(lr=100), steps=1000, inputs=ROWS)
    job = session.start_training("loss", gw.optim.SGD(lr=0), steps=10**12, inputs=ROWS | {"w": [1, 1]})
    with pytest.raises(gw.ConflictError):
        session.assign(ROWS)
    assert session.job(job.id).cancel().status == job.refresh().status == "cancelled"


def test_the_same_calls_can_be_awaited(url):
    async def main():
        async with gw.connect_async(url) as client, await client.session(REGRESSION) as session:
            doubled = 2 * session["loss"]
            results = await asyncio.gather(*(session.backward(doubled, inputs=ROWS) for _ in range(5)))
            trained = await session.train("loss", gw.optim.SGD(lr=0.1), steps=500, inputs=ROWS)
            return [result.value for result in results], trained.loss

    assert asyncio.run(main()) == ([5] * 5, pytest.approx(0))


def test_with_no_url_a_private_server_runs_until_it_is_closed():
    with gw.connect() as client:
        assert client.backward(gw.parameter("x", 3) ** 2).gradients["x"] == 6
    with gw.connect(client.url) as late, pytest.raises(gw.TransportError, match="no answer from"):
        late.ops()


def test_importing_loads_neither_numba_nor_fastapi():
    script = "import sys, gradwire; print({'numba', 'llvmlite', 'fastapi', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_loop_with_a_shared_layer(client, rng):
    cell, xs = gw.nn.GRUCell(3), gw.input("xs", ["time", 2], value=rng.standard_normal((4, 2)))
    first = cell(xs[0])

    def step(h, total, x):
        h = cell(x, h)
        return [h, total + h], [h]

    (last, total), (history,) = gw.scan(step, carry=[first, 0], each=[xs[1:]])
    unrolled = cell(xs[3], cell(xs[2], cell(xs[1], first)))
    values = client.forward([last, total, history, unrolled]).values
    assert_close(values[last], values[unrolled])
    assert_close(values[total], values[history].sum(0))


def test_sparse_gradients_and_growth(client):
    table, ids = gw.nn.Embedding(3, 1, sparse=True, name="table"), gw.input("ids", ["n"], dtype=np.int64)
    session = client.session(loss := gw.sum(table(ids)))
    session.grow({table.parameters["weight"]: 5})
    gradients = session.backward(loss, inputs={ids: [4, 1, 4]}).gradients
    assert gradients["table.weight"].ravel().tolist() == [0, 1, 0, 0, 2]
    assert gradients.sparse("table.weight").rows.tolist() == [1, 4]
    session.set_optimizer(gw.optim.SGD(lr=1))
    before = session.tensors()["table.weight"]
    session.step(gradients={"table.weight": gradients.sparse("table.weight")})
    assert_close(before - session.tensors()["table.weight"], gradients["table.weight"])


def test_a_tensor_can_be_named_after_it_was_sent(client):
    session = client.session(y := 2 * gw.parameter("x", 1))
    session.add(y.named("late"))
    assert session.forward("late")["late"] == 2


def test_a_rejected_training_call_keeps_the_optimizer(client):
    session = client.session(REGRESSION)
    with pytest.raises(gw.GraphError, match="did you mean 'epochs'"):
        session.train("loss", gw.optim.Adam(), epoch=1)
    with pytest.raises(gw.GraphError, match="lr: expected greater than or equal to 0"):
        gw.optim.Adam(lr=-1)
    with pytest.raises(gw.GraphError, match="unknown optimizer 'adam'"):
        session.train("loss", "adam", steps=1)
    for wrong in ({"kind": "adam"}, {}, gw.optim.Adam):
        with pytest.raises(TypeError, match=r"an optimizer is made like gw\.optim\.Adam\("):
            session.train("loss", wrong, steps=1)
    assert session.describe().optimizer is None


def test_results_can_be_copied_and_pickled(client):
    result = client.backward((x := gw.parameter("x", 3)) ** 2)
    assert copy.deepcopy(result).gradients[x] == pickle.loads(pickle.dumps(result)).gradients["x"] == 6


def test_a_busy_server_is_asked_again_for_as_long_as_the_caller_allows():
    with serving(max_jobs=1) as api, gw.connect(api.url) as patient, gw.connect(api.url, retry_for=0) as hasty:
        first, second = (patient.session(COUNTER) for _ in range(2))
        job = first.start_training("loss", gw.optim.SGD(lr=1), steps=10**12)
        with pytest.raises(gw.BusyError, match="the limit") as raised:
            hasty.attach(second.id).train("loss", gw.optim.SGD(lr=1), steps=3)
        assert (raised.value.code, raised.value.retry_after) == ("too_many_jobs", 1)
        # The first job ends only after the server has turned the second one away, so that one needs a retry.
        patient._transport._http.event_hooks["response"].append(lambda reply: reply.is_error and job.cancel())
        assert second.train("loss", steps=3).steps == 3


def test_a_rejected_retry_does_not_say_that_nothing_was_changed(monkeypatch):
    def reject(*_):
        raise next(errors)

    errors = itertools.chain([stopping_error()], itertools.repeat(QuotaError("too many calls")))
    with serving() as api, gw.connect(api.url, retry_for=1.9) as client:
        session = client.session(COUNTER)
        monkeypatch.setattr(Dispatcher, "dispatch", reject)
        for code in ("interrupted", "too_many"):
            with pytest.raises(gw.BusyError, match="too many calls") as raised:
                session.assign({"w": 1})
            assert raised.value.code == code


def test_a_change_can_be_tied_to_a_version_over_http_and_the_channel(client):
    with client.session(COUNTER) as session:
        session.set_optimizer(gw.optim.SGD(lr=1))
        for version in range(2, 14):
            assert session.step("loss", if_version=version).version == version + 1
            with pytest.raises(gw.StaleError):
                session.assign({"w": 0}, if_version=version)


def test_a_fork_knows_its_parents_tensors_and_is_independent(client):
    w = gw.parameter("w", 1.0)
    with client.session(loss := w**2) as session, session.fork(ttl=60) as fork:
        fork.assign({w: 3})
        assert [each.forward(loss)[loss] for each in (session, fork)] == [1, 9]
        assert fork.describe().ttl == 60


def test_a_malformed_key_is_not_quoted():
    with pytest.raises(gw.AccessError) as raised:
        gw.connect("localhost:1", api_key="top\nsecret")
    assert "secret" not in str(raised.value)


def test_a_forked_process_gets_its_own_replies(url):
    script = """
import multiprocessing, sys, gradwire as gw
session = gw.connect(sys.argv[1]).session([{"name": "x", "op": "input"}, {"name": "y", "expr": "2 * x"}], ttl=60)
def doubled(x):
    return session.forward("y", inputs={"x": x})["y"].item()
expected = [doubled(x) for x in range(200)]
with multiprocessing.get_context("fork").Pool(4) as pool:
    print(pool.map(doubled, range(200)) == expected)
"""
    assert subprocess.check_output([sys.executable, "-c", script, url], text=True, timeout=60) == "True\n"


def test_masked_elements_are_rejected_or_counted_as_missing(client):
    masked = np.ma.masked_less([2, -999], 0)
    with pytest.raises(gw.GraphError, match="node 'y': bad tensor: it has masked elements"):
        client.forward(y := gw.input("y", [2]), inputs={y: masked})
    fit = client.fit("y ~ a * x", {"x": [1, 2], "y": masked})
    assert (fit.parameters["a"], fit.dropped) == (pytest.approx(2), 1)
