"""Work that is split over several workers gives the same results as on one. The workers here run in this process."""

from contextlib import nullcontext

import numpy as np
import pytest

from gradwire_engine.core.errors import NonFiniteError
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import Minibatch
from gradwire_engine.model.derivatives import hvp
from gradwire_engine.model.execution import get_program
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.model.queries import backward, forward, used_parameters
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.model.steps import step
from gradwire_engine.nn.optimizers import SGD
from gradwire_engine.solvers.train import Train
from gradwire_engine.solvers.training.sharded import ShardBackwardQuery, ShardedTrainer
from gradwire_engine.solvers.training.trainer import Trainer
from gradwire_engine.transforms.sharding import Shard
from support.graphs import assert_close, formulas, node

LOOP = {"carry": {"h": "first"}, "each": {"row": "steps"}, "next": {"h": "new"}, "collect": ["new"]}
# These losses treat the batch's rows one by one, so a worker needs only its own.
BY_ROWS = {
    "mean": "cross_entropy(tanh(x[:, 0] @ w), label) + sum(w^2)",
    "sum and mean": "sum(relu(x @ w)) / 100 - mean(sin(x * w[0]))",
    "weighted classes": "cross_entropy(x[:, 1] @ w, label, ignore_index=2)",
    "dropout": "mean(dropout(x @ w, p=0.3)^2)",
    "attention": "mean(scaled_dot_product_attention(x @ w, layer_norm(x), x, is_causal=True)^2)",
    "convolution": "mean(max_pool1d(conv1d(x, w[:, :3, None] * w[0, :2], padding=1), kernel_size=2)^2)",
    "look-ups": "mean(embedding(label, w) * sort(concat(x[:, 0], x[:, 2] @ w, axis=1))[:, 2:6])",
    "lstm": "mean(lstm^2)",
    "loop": "mean(loop.h^2) + mean(loop.new)",
}
# These losses mix the rows, so part of their graph is computed whole.
MIXING = {
    "root": "sqrt(mean((x @ w)^2))",
    "centred": "mean((x @ w - mean(x @ w, axis=0))^3)",
    "pairs": "mean(logsumexp((x[:, 0] @ w) @ x[:, 1].T, axis=1))",
    "neighbours": "mean(((x @ w)[1:] - x[:-1])^2) + max(x @ w)",
    "places": "mean(cumulative_sum(x[:, 0] @ w, axis=0)^2 * arange(stop='batch')[:, None]) / 100",
    "statistics": "mean(norm^3)",
}


class FakeExecutor:
    """Stands in for a cluster of three workers, and counts what is sent to it."""

    size = 3
    pieces = 0
    puts = 0

    def put(self, value):
        self.puts += 1
        return value.fork() if isinstance(value, Model) else value

    def map(self, work, sent, common, pieces):
        self.pieces += len(pieces)
        return (work(sent, common, piece) for piece in pieces)


def model_with(loss, rows=13):
    rng = np.random.default_rng(0)
    body = formulas(new="tanh((h + row) @ w + w[1])")
    nodes = [
        node("x", "input", shape=["batch", 3, 4], value=rng.standard_normal((rows, 3, 4))),
        node("label", "input", shape=["batch"], value=rng.integers(0, 4, rows), dtype="int64"),
        node("w", "parameter", value=rng.standard_normal((4, 4)) / 2),
        node("lstm", "LSTM", "x", hidden_size=5),
        node("norm", "BatchNorm1d", "x"),
        node("loop", "scan", body=body, **LOOP),
        *formulas(first="w[0] * x[:, 0]", steps="permute_dims(x, axes=[1, 0, 2])"),
        *formulas(loss=loss, hits="sum(label == 1)"),
    ]
    model = Model(Graph(nodes))
    model.set_optimizer(SGD(lr=0.1, momentum=0.5, clip_norm=1))
    return model


@pytest.mark.parametrize("name", BY_ROWS | MIXING)
def test_sharded_training_is_that_of_one_worker(name):
    loss = (BY_ROWS | MIXING)[name]
    alone, sharded = model_with(loss), model_with(loss)
    executor = FakeExecutor()
    settings = Train(loss="loss", steps=4, batch_size=6 if name == "mean" else None, workers=3, metrics=["hits"])
    expected, *_ = Trainer(alone, settings).run(nullcontext, lambda: None)
    result, *_ = ShardedTrainer(sharded, settings, None, executor).run(nullcontext, lambda: None)
    assert executor.pieces == {"statistics": 0, "mean": 9}.get(name, 12)
    assert_close(*([(p.loss, p.metrics["hits"]) for p in r.history] for r in (result, expected)), 1e-11)
    for parameter, value in alone.read().items():
        assert_close(sharded.read()[parameter], value, 1e-11)


@pytest.mark.parametrize("name", sorted(BY_ROWS.keys() - {"dropout"}))
def test_a_worker_holds_only_its_own_rows(name):
    model = model_with(BY_ROWS[name], rows=4000)
    all_rows, few = (
        get_program(
            model,
            ShardBackwardQuery("loss", used_parameters(model.graph, "loss"), (), None, shard=shard),
            Feed(),
            minibatch=Minibatch("batch", 4000),
        )
        for shard in (Shard(0, 4000, 4000), Shard(40, 80, 4000))
    )
    assert few.arena_size < all_rows.arena_size / 3


def test_a_sharded_step_that_is_not_finite_changes_nothing():
    model = model_with("mean(log(x @ w))")
    before = model.read()["w"]
    with pytest.raises(NonFiniteError, match="stopped at step 1, which changed nothing: node 'loss': the loss is not"):
        ShardedTrainer(model, Train(loss="loss", steps=2, workers=2), None, FakeExecutor()).run(
            nullcontext, lambda: None
        )
    assert (model.optimizer_state.steps, model.optimizer_state.arrays, model.read()["w"] is before) == (0, {}, True)


def test_a_batch_that_is_split_over_workers_gives_the_same_results(rng, monkeypatch):
    monkeypatch.setattr("gradwire_engine.model.fan_out._MIN_SECONDS", 0)
    model, points = model_with(BY_ROWS["dropout"]), rng.random((10, 4, 4))
    feed = model.feed(CallSettings(inputs={"w": points}, training=True, seed=7, batch=["w"]))
    model.backend = Backend(None, executor := FakeExecutor())
    found = hvp(model, "loss", {"w": points[::-1]}, feed)
    model.backend = Backend()
    expected = hvp(model, "loss", {"w": points[::-1]}, feed)
    assert executor.pieces == 3
    assert_close(found.products["w"], expected.products["w"])


def test_a_model_is_sent_again_only_when_it_has_changed(rng, monkeypatch):
    monkeypatch.setattr("gradwire_engine.model.fan_out._MIN_SECONDS", 0)
    monkeypatch.setattr("gradwire_engine.compiler.program._QUICK_SECONDS", 0)
    model, executor = model_with("mean(norm^3) * sum(w)"), FakeExecutor()
    points, training = (
        model.feed(CallSettings(inputs={"x": rng.random((4, 13, 3, 4))}, seed=0, batch=["x"])),
        Feed(training=True),
    )
    changes = [
        lambda: model.assign({"w": np.ones((4, 4))}),
        lambda: step(model, "loss", training),
        lambda: backward(model, "loss", None, training, accumulate=True),
        lambda: model.extend(formulas(more="w")),
    ]
    for count, change in enumerate(changes, 1):
        change()
        expected, model.backend = forward(model, ["loss"], points)["loss"], Backend(None, executor)
        for _ in range(2):
            assert_close(forward(model, ["loss"], points)["loss"], expected)
        assert executor.puts == count
        model.backend = Backend()
