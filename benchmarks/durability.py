"""What durability adds to a step over HTTP, and to a job."""

import secrets

import httpx
import numpy as np
import with_gradwire
from harness import Repeated, heading, in_turns, repeated, row, server
from round_trips import HEADERS
from workloads import Workload, classifier, rosenbrock, weights

import gradwire as gw
from gradwire_server.protocol.codecs import encode_msgpack


def table(rows: int) -> Workload:
    data = {"ids": np.random.default_rng(0).integers(0, rows, 32)}
    return Workload({"t": weights(rows, 32)}, data, lambda nn, ids, t: nn.sum(ids**2), "Adagrad", lookups={"ids": "t"})


STEPS = {
    "Rosenbrock, 1,000 variables": rosenbrock,
    "Network 16-32-10, Adam": lambda: classifier([16, 32, 10], 32),
    "Network 64-128-10, Adam": lambda: classifier([64, 128, 10], 32),
    "32 rows of a table of 10,000": lambda: table(10_000),
    "32 rows of a table of 1,000,000": lambda: table(1_000_000),
}


def steps(http: httpx.Client, session: gw.Session) -> Repeated:
    path, body = f"/v1/sessions/{session.id}/step", encode_msgpack({"loss": "loss"})
    return repeated(
        lambda: http.post(path, content=body, headers={"Idempotency-Key": secrets.token_hex()}).raise_for_status()
    )


def main() -> None:
    heading(["µs a step", "In memory alone", "Durable", "Ratio"])
    with server() as client, httpx.Client(base_url=client.url, headers=HEADERS, trust_env=False) as http:
        for name, make in STEPS.items():
            runs = {f"{kept}": steps(http, with_gradwire.session(client, make(), kept)) for kept in (False, True)}
            fleeting, durable = in_turns(runs, 15, 0.1).values()
            row(f"{name}, a call each", fleeting * 1e6, durable * 1e6, durable / fleeting)
        work = classifier([784, 300, 100, 10], 10_000, 100)
        runs = {f"{kept}": with_gradwire.job(client, work, kept) for kept in (False, True)}
        fleeting, durable = in_turns(runs, 7, 2.5).values()
        row("Network 784-300-100-10, in a job of 2.5 s", fleeting * 1e6, durable * 1e6, durable / fleeting)


if __name__ == "__main__":
    main()
