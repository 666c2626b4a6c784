"""An example of each endpoint for the OpenAPI document, which the reference page can run as it stands."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

EXAMPLE_SESSION = "docs-example"


class Example(NamedTuple):
    body: object = None
    name: str = ""
    """The path's `{name}`."""
    requires: Sequence[str] = ()
    """The endpoints whose examples must have run before, besides the opening of the session."""


_NODES = [
    {"name": "x", "op": "input", "shape": ["batch"], "value": [1, 2, 3]},
    {"name": "y", "op": "input", "shape": ["batch"], "value": [3.1, 4.9, 7.2]},
    {"name": "w", "op": "parameter", "value": [1, 0]},
    {"name": "table", "op": "parameter", "shape": [2, 3], "init": {"kind": "normal"}, "requires_grad": False},
    {"name": "halved", "expr": "w / 2"},
    {"name": "error", "expr": "w[0] * x + w[1] - y"},
    {"name": "loss", "expr": "mean(error^2)"},
    {"name": "log_density", "expr": "-sum(error^2) / 2"},
]
_SQUARES = [{"name": "x", "op": "parameter", "value": [1, 2]}, {"name": "y", "expr": "sum(x^2)"}]
_DATA = {"x": [0, 1, 2, 3, 4], "y": [5.1, 2.9, 1.9, 1.1, 0.7]}
_DIRECTION = {"of": "loss", "tangents": {"w": [1, 0]}}
_OF_A_JOB = Example(requires=["start_job"])

EXAMPLES: Mapping[str, Example] = {
    "evaluate": Example({"of": "y", "nodes": _SQUARES}),
    "fit": Example({"formula": "y ~ a * exp(-b * x)", "data": _DATA}),
    "sample": Example({"formula": "y ~ a * exp(-b * x); b ~ normal(0, 1)", "data": _DATA}),
    "preview_table": Example({"data": "Time (s),y\n0,5.1\n1,2.9\n"}),
    "create_session": Example({"ttl": 3600, "nodes": _NODES}),
    "fork_session": Example({"ttl": 3600}),
    "restore_session": Example({"from": EXAMPLE_SESSION}),
    "add_nodes": Example({"nodes": [{"name": "rmse", "expr": "sqrt(loss)"}]}),
    "replace_nodes": Example({"nodes": [{"name": "worst", "expr": "max(abs(error))"}]}),
    "delete_node": Example(name="worst", requires=["replace_nodes"]),
    "forward": Example({"outputs": ["loss"], "inputs": {"w": [2, 1]}}),
    "backward": Example({"of": "loss"}),
    "step": Example({"loss": "loss"}, requires=["set_optimizer"]),
    "jvp": Example(_DIRECTION),
    "hvp": Example(_DIRECTION),
    "jacobian": Example({"of": "error"}),
    "hessian": Example({"of": "loss"}),
    "check": Example({"of": "loss"}),
    "assign_tensors": Example({"tensors": {"w": [2, 1]}}),
    "append_rows": Example({"tensors": {"x": [4], "y": [8.8]}}),
    "assign_computed": Example({"from": {"w": "halved"}}),
    "grow_tables": Example({"rows": {"table": 4}}),
    "set_optimizer": Example({"kind": "adam", "lr": 0.1}),
    "set_named_optimizer": Example({"kind": "sgd", "lr": 0.01}, name="plain"),
    "delete_named_optimizer": Example(name="plain", requires=["set_named_optimizer"]),
    "read_learning_rate": Example(requires=["set_optimizer"]),
    "start_job": Example({"kind": "sample", "log_density": "log_density", "draws": 500}),
    **dict.fromkeys(["read_job", "read_history", "read_draws", "delete_draws", "follow_job", "cancel_job"], _OF_A_JOB),
    "publish_model": Example({"inputs": ["w"], "outputs": ["error"]}, name="docs-example"),
    "withdraw_model": Example(name="docs-example", requires=["publish_model"]),
}
