"""Writes a sample of this release's format. Run it once for each new format, and never change an older sample."""

import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from gradwire_server.store.schema import FORMAT
from support.graphs import CLIMB, COUNTER, formulas, node
from support.server import eventually, serving

NODES = [
    node("ids", "input", shape=["batch"], dtype="int64", value=[0, 3, 3, 7]),
    node("table", "parameter", shape=[300, 8], init={"kind": "normal"}, sparse=True),
    node("fc", "Linear", "rows", out_features=2),
    node("declared", "parameter", value=[[1, 2]] * 2000, sparse=True),
    node("gain", "parameter", value=[1, 2]),
    node("base", "parameter", shape=[2**15], init={"kind": "ones"}, requires_grad=False),
    *formulas(rows="embedding(ids, table)", loss="mean((fc * gain * declared[ids])^2)"),
]
STEP = ["POST", "/v1/sessions/model/step", {"Idempotency-Key": "third"}, {"loss": "loss"}]


def fill(api):
    """Create the sample's sessions, and return the requests whose replies later releases must reproduce."""
    model = api.session(
        NODES, {"kind": "adam", "schedule": {"kind": "exponential", "gamma": 0.9}}, id="model", dtype="float32"
    )
    job = model("POST", "/jobs?wait=60", kind="train", loss="loss", steps=2)["id"]
    api(*STEP[:3], **STEP[3])
    model("PUT", "/optimizers/other", kind="sgd", groups=[{"parameters": ["fc.*"], "lr": 1}])
    model("POST", "/nodes", nodes=formulas(twice="2 * loss"))
    model("POST", "/backward", of="twice", accumulate=True)
    model("PUT", "/models/published", inputs=["gain"], outputs=["twice"])
    routes = ["", "/graph", "/tensors?tensors=packed", "/gradients", f"/jobs/{job}"]

    nodes = [*COUNTER, node("x", "input", shape=["batch"], value=[0] * 4), *formulas(total="loss + mean(x)")]
    running = api.session(nodes, CLIMB, id="running", ttl=3600)
    settings = {"validation": {"fraction": 0.25, "every": 1000}, "early_stopping": {"patience": 5}}
    running("POST", "/jobs", kind="train", loss="total", steps=10**12, **settings)
    eventually(lambda: running("GET")["steps"] > 2000, "the job to make 2,000 steps")
    return [
        STEP,
        ["POST", "/InputSizes", {}, {"name": "published"}],
        *(["GET", model.path + route, {}, {}] for route in routes),
    ]


if __name__ == "__main__":
    sample = Path(__file__).parent / FORMAT
    sample.mkdir()
    with tempfile.TemporaryDirectory() as data:
        with serving(Path(data)) as api:
            exchanges = [[request, api(*request[:3], **request[3])] for request in fill(api)]
            (sample / "replies.json").write_text(json.dumps(exchanges) + "\n")
            (sample / "model.safetensors").write_bytes(api.at("model").checkpoint())
        with closing(sqlite3.connect(Path(data) / "gradwire.sqlite")) as connection:
            connection.execute("VACUUM INTO ?", [str(sample / "gradwire.sqlite")])
