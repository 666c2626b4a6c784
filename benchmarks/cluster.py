"""What a cluster adds to a call, and what a second one-core worker gains. It needs what `make test-cluster` does."""

import sys
from pathlib import Path

import httpx
import numpy as np
import with_gradwire
from durability import steps
from harness import heading, in_turns, repeated, row, server
from round_trips import HEADERS, POINT, small_session
from workloads import classifier, rosenbrock

import gradwire as gw
from gradwire_server.protocol.codecs import encode_msgpack

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.cluster import Cluster


def latency(clients: list[gw.Client]) -> None:
    body = encode_msgpack({"of": "loss", "inputs": {"w": POINT}})
    heading(["µs a call, by httpx", "One server", "The cluster, through nginx", "Added"])
    runs = {"Rosenbrock's gradient": {}, "A durable step with a key": {}}
    for client in clients:
        http = httpx.Client(base_url=client.url, headers=HEADERS, trust_env=False)
        path = f"/v1/sessions/{small_session(client).id}/backward"
        reading, changing = runs.values()
        reading[client.url] = repeated(lambda http=http, path=path: http.post(path, content=body).raise_for_status())
        changing[client.url] = steps(http, with_gradwire.session(client, rosenbrock()))
    for name, pair in runs.items():
        alone, clustered = np.array([*in_turns(pair).values()]) * 1e6
        row(name, alone, clustered, clustered - alone)


def training(client: gw.Client) -> None:
    heading(["ms a step", "One worker", "Two", "Gain", "Two, less half of one"])
    for width, rows in ((512, 512), (512, 4096), (512, 16_384), (1024, 16_384)):
        session = with_gradwire.session(client, classifier([256, width, width, 10], rows))
        runs = {
            f"{count}": lambda steps, count=count: session.train("loss", steps=steps, workers=count)  # noqa: B023
            for count in (1, 2)
        }
        one, two = np.array([*in_turns(runs, 3, 8 if rows > 5000 else 2).values()]) * 1e3
        row(f"Network 256-{width}-{width}-10, batch {rows:,}", one, two, one / two, two - one / 2)
        session.delete()


def main() -> None:
    with Cluster(api_keys="") as cluster, gw.connect(cluster.url) as client:
        with server() as alone:
            latency([alone, client])
        training(client)


if __name__ == "__main__":
    main()
