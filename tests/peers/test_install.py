"""The ways to install, each into a clean environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from support.server import Process

ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, env=CLEAN, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_package_serves_and_fits(source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "--quiet", "--no-compile", source(tmp_path), cwd=tmp_path)
    (tmp_path / "data.csv").write_text("x,y\n1,2\n2,4\n3,6\n")
    command = tmp_path / "env/bin/gradwire"
    fit = run(command, "fit", "data.csv", "y ~ a * x", "--start", "a=1", "--plot", "fit.png", "--json", cwd=tmp_path)
    assert json.loads(fit)["parameters"]["a"] == pytest.approx(2)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    with Process(tmp_path, command) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        pending, fetched = {"", "docs"}, set()
        while pending:
            fetched.add(path := pending.pop())
            text = http.get(f"/{path}").raise_for_status().text
            linked = re.findall(r'"(?:static|\.)/([\w.-]+)"', text) if len(text) < 100_000 else []
            pending |= {f"static/{name}" for name in linked} - fetched
        assert {"static/plotly.min.js", "static/swagger-ui-bundle.js", "static/job.js"} <= fetched
        http.post("/v1/sessions", json={"id": "s", "nodes": [{"name": "w", "op": "input"}]})
        assert http.get("/v1/sessions/s/graph?format=svg").text.startswith("<svg")
