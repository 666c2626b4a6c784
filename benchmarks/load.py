"""Measures a server under heavy use. Run `load.py [csv] [json] [nodes] [tenants]`, by default all. It needs Linux."""

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import httpx
import numpy as np
import orjson
import pandas as pd
from harness import fresh_client, peak_growth_mb, print_heading, print_row, run_gradwire, time_call

import gradwire as gw
from gradwire_server.protocol.codecs import CSV, File
from gradwire_server.protocol.messages import SessionInfo
from gradwire_server.protocol.params import UploadParams
from gradwire_server.sessions.uploads import read_upload

ROWS = 5_000_000
ELEMENTS = 8_000_000
NODES = 3000
_DISTINCT_ROWS = 50_000


class Cost(NamedTuple):
    seconds: float
    peak_mb: float
    """How far the call raised the server's resident memory."""


@contextlib.contextmanager
def fresh_server() -> Iterator[tuple[httpx.Client, Callable[[Callable[[], httpx.Response]], Cost]]]:
    """Yield a client of a new server, and a function that measures a call to that server."""

    def cost(call: Callable[[], httpx.Response]) -> Cost:
        times = []
        peak = peak_growth_mb(process.pid, lambda: times.append(time_call(lambda: call().raise_for_status())))
        return Cost(times[0], peak)

    with run_gradwire() as process, httpx.Client(base_url=process.url, trust_env=False, timeout=None) as http:
        yield http, cost


def measure_upload(
    title: str, frame: pd.DataFrame, inputs: list[dict[str, object]], rows: int, **style: object
) -> None:
    header, _, lines = frame.to_csv(index=False, **style).encode().partition(b"\n")
    content = header + b"\n" + lines * (rows // len(frame))
    read_options = {key: value for key, value in style.items() if key in ("sep", "decimal")}
    theirs = time_call(lambda: pd.read_csv(io.BytesIO(content), **read_options))
    with fresh_server() as (http, cost):
        info = SessionInfo.read(http.post("/v1/sessions", json={"id": "s", "nodes": inputs}).json())
        read = time_call(lambda: read_upload(File(content, CSV), UploadParams(), info.nodes, len(content)))
        pieces = (content[start : start + 2**20] for start in range(0, len(content), 2**20))
        headers = {"Content-Type": CSV, "Content-Length": str(len(content))}
        uploaded, peak = cost(lambda: http.patch("/v1/sessions/s/tensors", content=pieces, headers=headers))
    size = len(content) / 2**20
    print_row(title, size, theirs, read / theirs, uploaded / theirs, peak / size)


def measure_csv() -> None:
    def inputs(*names: str) -> list[dict[str, object]]:
        return [{"name": name, "op": "input", "shape": ["n"]} for name in names]

    rng = np.random.default_rng(0)
    exact = pd.DataFrame(rng.normal(size=(_DISTINCT_ROWS, 3)), columns=[*"xyz"])
    short = exact.round(3)
    xyz = inputs(*"xyz")
    arms = ["control", "drug"]
    notes = ["", "fasting", 'ate "a little", early', "two\nlines"]
    with_text = short[["x", "y"]].assign(arm=rng.choice(arms, len(short)), note=rng.choice(notes, len(short)))
    pixels = pd.DataFrame(rng.integers(0, 256, (1000, 784))).add_prefix("p")
    print_heading(
        ["CSV", "MB", "pandas, s", "Reading over that", "Sending, reading and storing", "Peak memory over the MB"]
    )
    measure_upload("Three columns of short numbers", short, xyz, ROWS)
    measure_upload("Three columns of 17 digits", exact, xyz, ROWS * 3 // 5)
    measure_upload("Semicolons, decimal commas, CRLF", short, xyz, ROWS, sep=";", decimal=",", lineterminator="\r\n")
    measure_upload("Every cell quoted", short, xyz, ROWS, quoting=1)
    measure_upload("Spaces between cells", short, xyz, ROWS, sep=" ")
    measure_upload("Labels and notes", with_text, [*inputs("x", "y"), inputs("arm")[0] | {"categories": arms}], ROWS)
    measure_upload("784 columns", pixels, [inputs("x")[0] | {"shape": ["n", 784], "column": [*pixels]}], 60_000)


def measure_json() -> None:
    finite = np.random.default_rng(0).normal(size=ELEMENTS)
    many = np.select([finite < -1, finite > 1, finite > 0], [-np.inf, np.inf, np.nan], finite)
    one = finite.copy()
    one[ELEMENTS // 2] = np.inf

    def costs(values: np.ndarray) -> tuple[float, float, float]:
        with fresh_server() as (http, cost), gw.connect(str(http.base_url)) as client:
            x = gw.input("x", ["n"])
            session = client.session(x, durable=False)
            path = f"/v1/sessions/{session.id}/tensors"
            session.assign({x: values})
            reply, peak = cost(lambda: http.get(f"{path}?names=x"))
            # The request repeats the reply's tensors as text, without its version.
            body = b'{"tensors":%s}' % http.get(f"{path}?names=x").content.partition(b":")[2].rpartition(b',"v')[0]
            return reply, peak, cost(lambda: http.patch(path, content=body)).seconds

    print_heading(
        [f"{ELEMENTS:,} numbers as JSON, over the same when finite", "Reply's time", "Its memory", "Request's time"]
    )
    baseline = costs(finite)
    for title, values in {"One is infinite": one, "Two thirds are infinite or NaN": many}.items():
        print_row(title, *(ours / base for ours, base in zip(costs(values), baseline, strict=True)))


def measure_nodes() -> None:
    def measure_growth(title: str, add: Callable[[int], object]) -> None:
        times = [time_call(lambda: add(number)) for number in range(NODES)]  # noqa: B023 - called at once
        print_row(title, sum(times), np.median(times[-NODES // 10 :]) / np.median(times[: NODES // 10]))

    def by_http(query: str) -> Callable[[int], object]:
        path = f"/v1/sessions/{client.session(gw.parameter('n0', 1.0)).id}/nodes{query}"
        bodies = [orjson.dumps({"nodes": [{"name": f"n{k + 1}", "expr": f"sin(n{k})"}]}) for k in range(NODES)]
        return lambda k: http.post(path.format(k + 1), content=bodies[k]).raise_for_status()

    print_heading(
        [f"Adding {NODES:,} nodes to a durable session, a call each", "Seconds", "The last calls over the first"]
    )
    with fresh_client() as client, httpx.Client(base_url=client.url, trust_env=False) as http:
        x = gw.parameter("x", 1.0)
        session = client.session(x)
        measure_growth("Ops, from Python", lambda _: session.add(gw.sin(x)))
        session = client.session(x)
        measure_growth("Parameters, from Python", lambda k: session.add(gw.parameter(f"p{k}", [1.0, 2.0])))
        measure_growth("Formulas, by HTTP with `skip`", by_http("?skip={}"))
        measure_growth("Formulas, by HTTP with all nodes in each reply", by_http(""))


def measure_tenants() -> None:
    def evaluate(tenant: str, *formulas: str) -> None:
        chain = [{"name": f"g{k}", "expr": expr} for k, expr in enumerate(formulas)]
        body = {"nodes": [{"name": "x", "op": "parameter", "value": 0.5}, *chain], "outputs": [chain[-1]["name"]]}
        http.post("/v1/evaluate", json=body, headers={"Authorization": f"Bearer {tenant}"})

    def time_new_formula(tenant: str) -> float:
        """Return the median seconds to evaluate a formula that the server has never seen."""
        times = []
        for _ in range(9):
            times.append(time_call(lambda: evaluate(tenant, f"x^2 + {time.time()}")))
            time.sleep(0.3)  # spreads the samples over the slow compiles
        return float(np.median(times))

    settings = {"GRADWIRE_API_KEYS": "a:a,b:b,c:c,d:d", "GRADWIRE_MAX_CALL_SECONDS": "15"}
    print_heading(["A new formula, while three tenants each have six slow compiles", "ms", "Over an idle server"])
    with mock.patch.dict(os.environ, settings), fresh_server() as (http, _):
        idle = time_new_formula("d")
        derivatives = [f"grad(g{k}, x)" for k in range(16)]
        heavy = [
            (tenant, f"exp(sin(x)) * tanh(x) / ({k} + x^2)", *derivatives) for k, tenant in enumerate("abc" * 6, 1)
        ]
        threads = [threading.Thread(target=evaluate, args=call) for call in heavy]
        for thread in threads:
            thread.start()
        time.sleep(2)  # lets the slow compiles get under way
        for title, tenant in {"Of a fourth tenant": "d", "Of one of the three": "a"}.items():
            elapsed = time_new_formula(tenant)
            print_row(title, elapsed * 1000, elapsed / idle)
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    parts = {"csv": measure_csv, "json": measure_json, "nodes": measure_nodes, "tenants": measure_tenants}
    for name in [name for name in sys.argv[1:] if name in parts] or parts:
        parts[name]()
