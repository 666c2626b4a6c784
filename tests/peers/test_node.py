"""The example for Node, and TypeScript's types from the OpenAPI document."""

import json
import subprocess
from pathlib import Path

import numpy as np
from scipy import optimize

from gradwire_server.routes.table import ENDPOINTS
from support.graphs import formulas, node
from support.server import serving

NODES = [
    node("x", "input", shape=["batch"], value=[1, 2, 3, 4], column="X"),
    node("w", "parameter", value=[1, 2]),
    node("table", "parameter", shape=[3, 2], init={"kind": "normal", "std": 0.1}, sparse=True),
    node("fc", "Linear", "w", out_features=2),
    *formulas(r="w[0] * x + w[1] - x^2", loss="mean(r^2) + sum(table[1])", odd="w / 0"),
]
S = "/v1/sessions/s"
DIRECTION = {"of": "loss", "tangents": {"w": [1, 0]}}
CALLS = [
    ("POST", "/v1/sessions", {"id": "s", "nodes": NODES}),
    ("POST", "/v1/evaluate", {"nodes": NODES, "of": "loss"}),
    ("POST", "/v1/fit", {"formula": "y ~ a[g]; d = a[0]", "data": "g,y\nu,1\nu,2\nv,4", "predict": {}, "plot": True}),
    ("POST", "/v1/sample", {"formula": "y ~ normal(a, 1); a ~ normal(0, 9)", "data": "y\n1\n2", "draws": 20}),
    ("POST", "/v1/preview", {"data": "x,y\n1,2"}),
    ("POST", f"{S}/nodes", {"nodes": formulas(twice="2 * loss", lp="-sum(w^2)")}),
    ("PUT", f"{S}/nodes", {"nodes": formulas(twice="loss + loss")}),
    ("DELETE", f"{S}/nodes/twice", None),
    ("POST", f"{S}/append", {"tensors": {"x": [5]}}),
    ("POST", f"{S}/assign", {"from": {"w": "fc"}}),
    ("PATCH", f"{S}/tensors", {"tensors": {"w": [2, 1]}}),
    ("POST", f"{S}/grow", {"rows": {"table": 4}}),
    ("PUT", f"{S}/optimizer", {"kind": "adam", "schedule": {"kind": "exponential", "gamma": 0.9}}),
    ("GET", f"{S}/learning_rate", None),
    ("PUT", f"{S}/optimizers/plain", {"kind": "sgd", "lr": 0.1}),
    ("DELETE", f"{S}/optimizers/plain", None),
    ("POST", f"{S}/forward", {"outputs": ["loss"], "profile": True}),
    ("POST", f"{S}/forward", {"outputs": ["odd"], "keep": True}),
    ("POST", f"{S}/forward?tensors=packed", {"outputs": ["r"]}),
    ("POST", f"{S}/backward", {"of": "loss", "accumulate": True}),
    ("GET", f"{S}/gradients", None),
    ("DELETE", f"{S}/gradients", None),
    ("POST", f"{S}/step", {"loss": "loss"}),
    *(("POST", f"{S}/{route}", DIRECTION) for route in ("jvp", "hvp")),
    *(("POST", f"{S}/{route}", {"of": "loss", "wrt": ["w"]}) for route in ("jacobian", "hessian", "check")),
    ("POST", f"{S}/jobs?wait=60", {"kind": "minimize", "loss": "loss", "wrt": ["w"], "bounds": {"w": [0, None]}}),
    ("POST", f"{S}/jobs?wait=60", {"kind": "least_squares", "residuals": "r", "predict": {"of": "r"}}),
    ("POST", f"{S}/jobs?wait=60", {"kind": "sample", "log_density": "lp", "draws": 20}),
    *((method, f"{S}/jobs/{{job}}/draws", None) for method in ("GET", "DELETE")),
    ("POST", f"{S}/jobs?wait=60", {"kind": "train", "loss": "loss", "steps": 2, "validation": 0.5}),
    *(("GET", f"{S}/jobs{rest}", None) for rest in ("", "/{job}", "/{job}/history")),
    ("DELETE", f"{S}/jobs/{{job}}", None),
    ("PUT", f"{S}/models/m", {"inputs": ["w"], "outputs": ["r"]}),
    *(("GET", path, None) for path in ("/v1/sessions", S, f"{S}/graph", f"{S}/tensors", f"{S}/summaries")),
    ("DELETE", f"{S}/models/m", None),
    ("POST", f"{S}/fork", {"id": "copy"}),
    ("POST", f"{S}/restore", {"from": "copy"}),
    *(("GET", path, None) for path in ("/healthz", "/v1/ops")),
    ("POST", f"{S}/forward", {"outputs": ["missing"]}),
]


def test_the_example_fits(url):
    printed = subprocess.check_output(["node", Path(__file__).parents[2] / "examples/fit.mjs", url], text=True)
    best, covariance = optimize.curve_fit(lambda x, a, b: a * np.exp(-b * x), range(5), [5.1, 2.9, 1.9, 1.1, 0.7])
    estimates = [f"{name} = {best[k]:.3f} ± {covariance[k, k] ** 0.5:.3f}" for k, name in enumerate("ab")]
    assert printed.splitlines() == ["slope by a at the start: -10.670", *estimates]


def test_generated_types_compile_and_describe_real_requests_and_replies(tmp_path):
    lines, job, unseen = ['import type { operations } from "./gradwire";'], None, {e.name: e for e in ENDPOINTS}
    with serving() as api:
        (tmp_path / "openapi.json").write_bytes(api.http.get("/openapi.json").content)
        for number, (method, target, body) in enumerate(CALLS):
            reply = api.http.request(method, target := target.format(job=job), json=body)
            endpoint = next(e for e in ENDPOINTS if e.method == method and e.pattern.match(target.partition("?")[0]))
            job = reply.json()["id"] if endpoint.name == "start_job" else job
            unseen.pop(endpoint.name, None)
            assert reply.is_success == (number < len(CALLS) - 1), reply.text
            operation, status = f'operations["{endpoint.name}"]', reply.status_code if reply.is_success else '"default"'
            kind = f'{operation}["responses"][{status}]["content"]["{reply.headers["content-type"]}"]'
            lines.append(f"export const reply{number}: {kind} = {reply.text};")
            if body is not None:
                kind = f'{operation}["requestBody"]["content"]["application/json"]'
                lines.append(f"export const request{number}: {kind} = {json.dumps(body)};")
    assert unseen.keys() == {"delete_session", "follow_job", "read_checkpoint", "read_metrics"}  # none gives JSON
    step = 'operations["step"]["responses"][200]["content"]["application/json"]'
    lines += ["// @ts-expect-error", f'export const wrong: {step}["values"] = {{ loss: "high" }};']
    (tmp_path / "replies.ts").write_text("\n".join(lines))
    for command in (
        "npm install --silent --prefix . openapi-typescript@7 typescript@5",
        "npx openapi-typescript openapi.json --output gradwire.ts",
        "npx tsc --strict --noEmit --target es2022 --moduleResolution bundler --module es2022 replies.ts",
    ):
        done = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
