"""Data frames, displays, and SciPy."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize

import gradwire as gw
from gradwire.adapters.scipy import Objective
from support.graphs import assert_close

COLUMNS = {"Dose (µM)": [1, 2, 1, 2, 3], "Arm": ["<b>", "<b>", "drug", "drug", "drug"], "y": [2.0, 4.2, 3.0, 6.0, 9.1]}


@pytest.fixture(params=[pd, pl], ids=["pandas", "polars"])
def frame(request):
    return request.param.DataFrame


def test_a_data_frame_fills_inputs(client, frame):
    dose, arm = gw.input("dose", ["n"], column="Dose (µM)"), gw.input("arm", ["n"], categories=["drug", "<b>"])
    with client.session(effect := gw.parameter("k", [10, 1])[arm] * dose) as session:
        session.assign(frame(COLUMNS))
        assert session.forward(effect)[effect].tolist() == [1, 2, 10, 20, 30]
        for column, cells in (("Dose (µM)", [1, None, 1, 1, 1]), ("Arm", ["drug", None, "drug", "drug", "drug"])):
            with pytest.raises(gw.GraphError, match=f"row 1, column '{column[:3]}.*the value is missing"):
                session.assign(frame(COLUMNS | {column: cells}))


def test_each_group_gets_its_own_estimate(client, frame):
    at = {"Arm": ["drug"], "Dose (µM)": [2]}
    for data, new in ((frame(COLUMNS), frame(at)), (COLUMNS, at)):
        fit = client.fit("y ~ k[Arm] * `Dose (µM)`", data, {"k": 1}, predict=new)
        assert_close([*fit.parameters["k"], *fit.prediction.value], [10.4 / 5, 42.3 / 14, 42.3 / 7], 1e-9)
        assert fit.groups == {"k": ["<b>", "drug"]}
    assert "<td>k[&lt;b&gt;]</td><td>2.08</td>" in fit._repr_html_()


def test_graphs_sessions_and_minima_display(client):
    loss = gw.sum((gw.parameter("µ", [0, 0]) - 1) ** 2).named("loss")
    assert {"µ", "float64[2]", "loss"} <= set(ElementTree.fromstring(loss._repr_svg_()).itertext())
    with client.session(loss) as session:
        assert "<td>µ</td><td>parameter</td><td>float64[2]</td>" in (html := session._repr_html_())
        assert "data:image/svg+xml" in html
        assert "<td>[1. 1.]</td>" in session.minimize(loss)._repr_html_()
    assert "<img" not in session._repr_html_()


def test_scipy_s_checker_and_solvers_take_an_objective(client, rng):
    w, c = gw.parameter("w", np.zeros((2, 2)), sparse=True), gw.parameter("c", 0.0)
    flat = gw.concat(gw.reshape(w, shape=[4]), c[None])
    loss = gw.sum(100 * (flat[1:] - flat[:-1] ** 2) ** 2 + (1 - flat[:-1]) ** 2)
    with client.session(loss) as session:
        f, x = Objective(session, loss, [w, c]), rng.random(5)
        assert optimize.check_grad(f.value, f.gradient, x) < 1e-4
        assert_close(f.hessp(x, x), optimize.rosen_hess_prod(x, x))
        assert_close(f.hess(x), optimize.rosen_hess(x))
        f = Objective(session, loss)
        best = optimize.minimize(f, f.x0, jac=True, hessp=f.hessp, method="trust-ncg", tol=1e-10)
        assert_close(f.split(best.x)["w"], np.ones((2, 2)), 1e-7)
        assert not session.tensors()["w"].any()


def test_a_row_that_sums_up_a_frame_is_refused(client):
    summed, wells = {"x": [1, 2, 3], "y": [2, 4, 6]}, ["a", "b", "Total"]
    indices = (wells, ["a", "b", "All"], pd.MultiIndex.from_arrays([wells, ["1", "2", ""]]))
    for data in (*(pd.DataFrame(summed, index) for index in indices), pl.DataFrame(summed | {"well": wells})):
        with pytest.raises(gw.GraphError, match="seems to sum up the others"):
            client.fit("y ~ k * x", data, {"k": 1})
    grouped = pd.DataFrame(summed | {"kind": ["peak", "peak", "mean"]}, [0.5, 1.5, 2.5])
    assert client.fit("y ~ k[kind] * x", grouped, {"k": 1}).groups == {"k": ["mean", "peak"]}
    others = {"grade": ["low", "average", "average"], "id": pl.Series([1, 2, 3], dtype=pl.Int128)}
    assert client.fit("y ~ k * x", pl.DataFrame(summed | others), {"k": 1}).dof == 2


def test_a_named_index_is_a_column_and_a_lazy_frame_is_not_a_frame_yet(client):
    line = {"x": [1, 2, 3], "y": [2, 4, 6]}
    for drop in (True, False):
        assert_close(client.fit("y ~ k * x", pd.DataFrame(line).set_index("x", drop=drop), {"k": 1}).parameters["k"], 2)
    with pytest.raises(TypeError, match="collect it first"):
        client.fit("y ~ k * x", pl.LazyFrame(line), {"k": 1})


def test_a_header_that_is_a_number_is_not_taken_for_one_in_silence(client):
    plate = {"450": [1, 2, 3], "y": [2, 4, 6]}
    assert client.fit("y ~ k * `450`", plate, {"k": 1}).warnings == []
    assert "450 was read as a number" in client.fit("y ~ k * 450", pl.DataFrame(plate), {"k": 1}).warnings[0]
    with pytest.raises(gw.GraphError, match="names no column; a header that is a number goes in backticks"):
        client.fit("600 ~ k * 450", plate, {"k": 1})
