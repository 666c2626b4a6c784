"""A sparse table's gradient and update touch only the rows that were looked up."""

import numpy as np
import pytest

from gradwire_engine.core.errors import GraphError
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.execution import get_program
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.model.queries import backward
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.model.steps import LossStep, apply_gradients, step
from gradwire_engine.nn import optimizers
from gradwire_engine.runtime.thread_pool import ThreadPool
from support.graphs import assert_close, formulas, node

TABLE = np.arange(1.0, 19.0).reshape(6, 3) / 10
LOOP = node("loop", "scan", carry={"s": 1}, each={"i": "ids"}, body=formulas(t="s * sum(table[i])"), next={"s": "t"})


def model_with(loss, sparse, table=TABLE, ids=(4, 1, 4), **leaf):
    leaves = [
        node("table", "parameter", value=table, sparse=sparse, **leaf),
        node("ids", "input", shape=["n"], value=ids, dtype="int64"),
    ]
    return Model(Graph([*leaves, LOOP, *formulas(y=loss)]))


@pytest.mark.parametrize(
    ("loss", "rows"),
    [
        ("sum(embedding(ids, table)^2)", [1, 4]),
        ("sum(table[ids] * take(table, ids - 1))", [0, 1, 3, 4]),
        ("sum(sin(table[ids, 1:])) + sum(table[-ids, 0])", [1, 2, 4, 5]),
        ("loop.s", [1, 4]),
        ("sum(table[ids]) + sum(table^2)", list(range(6))),
        ("sum(ids * 1.0)", []),
    ],
)
def test_a_gradient_holds_the_rows_that_were_looked_up(loss, rows):
    sparse, dense = (backward(model_with(loss, kind), "y", None, Feed()).gradients["table"] for kind in (True, False))
    assert sparse.rows.tolist() == rows
    assert_close(np.asarray(sparse), dense)


@pytest.mark.parametrize(
    "optimizer",
    [
        optimizers.SGD(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, clip_value=2),
        optimizers.Adam(lr=0.1, amsgrad=True, l1=0.1, clip_norm=1),
        optimizers.AdamW(lr=0.1),
        optimizers.Adagrad(lr_decay=0.1),
        optimizers.RMSprop(centered=True, momentum=0.5),
    ],
    ids=lambda optimizer: optimizer.kind,
)
@pytest.mark.parametrize("accumulating", [False, True])
def test_touched_rows_move_as_a_dense_table_of_them_would(optimizer, accumulating):
    sparse, dense = (
        model_with("sum(table[ids]^3)", True),
        model_with("sum(table[ids]^3)", False, TABLE[[1, 4]], (1, 0, 1)),
    )
    for model in (sparse, dense):
        model.set_optimizer(optimizer)
        for _ in range(4):
            if accumulating:
                backward(model, "y", None, Feed(), cotangent=0.25, accumulate=True)
                backward(model, "y", None, Feed(), cotangent=0.75, accumulate=True)
                apply_gradients(model, None, Feed())
            else:
                step(model, "y", Feed())
    assert_close(sparse.read()["table"][[1, 4]], dense.read()["table"])
    assert (sparse.read()["table"][[0, 2, 3, 5]] == TABLE[[0, 2, 3, 5]]).all()


@pytest.mark.parametrize("row", [(), (1,), (2,), (5,), (3, 11), (700,)], ids=str)
@pytest.mark.parametrize("count", [1, 5, 900])
def test_rows_of_any_shape_are_updated_in_place(row, count, rng):
    """A second table with one look-up has an update with as many elements, so the two may share a kernel."""
    table, ids, other = rng.random((1000, *row)), rng.integers(0, 1000, count), rng.random((3, count))
    model = model_with("sum(table[ids]^2)", True, table, ids)
    model.extend(
        [node("other", "parameter", value=other, sparse=True), node("one", "constant", value=[2], dtype="int64")]
    )
    model.extend(formulas(both="y + sum(other[one])"))
    model.backend = Backend(ThreadPool(2))
    model.set_optimizer(optimizers.SGD(lr=0.01, momentum=0.5))
    uses, velocity = np.bincount(ids, minlength=1000).reshape(-1, *[1] * len(row)), 0
    for _ in range(3):
        step(model, "both", Feed())
        velocity = 0.5 * velocity + 2 * uses * table
        table = table - 0.01 * velocity
    assert_close(model.read()["table"], table)
    assert_close(other - model.read()["other"], np.outer([0, 0, 0.0425], np.ones(count)))


def test_a_step_needs_no_memory_of_the_table_s_size():
    model = model_with("sum(table[ids]^2)", True, np.ones((100_000, 3)))
    model.set_optimizer(optimizers.Adam())
    assert get_program(model, LossStep((), model.optimizer_state.rule(), "y"), Feed()).arena_size < 4096


def test_a_table_grows_from_its_init_and_keeps_its_state():
    model = model_with("-sum(table[ids])", True, np.zeros((1, 1)), [0], init={"kind": "constant", "val": 5})
    model.set_optimizer(optimizers.Adagrad(lr=1, eps=0))
    step(model, "y", Feed())
    model.grow({"table": 3})
    step(model, "y", model.feed(CallSettings(inputs={"ids": [0, 2]}, training=True, seed=0)))
    assert_close(model.read()["table"].ravel(), [1 + 0.5**0.5, 5, 6])
    assert Graph([declaration.fields for declaration in model.graph.declarations])["table"].shape == (3, 1)


@pytest.mark.parametrize(
    ("rows", "words"),
    [({"table": 2}, "cannot shrink"), ({"table": 9, "ids": 9}, "only a parameter"), ({"table": 7}, "broadcast")],
)
def test_growth_that_does_not_fit_changes_nothing(rows, words):
    model = model_with("sum(table * arange(stop=6)[:, None])", False)
    with pytest.raises(GraphError, match=words):
        model.grow(rows)
    assert model.graph["table"].shape == model.read()["table"].shape == (6, 3)
