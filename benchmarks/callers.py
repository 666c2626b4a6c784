"""Many callers at once, and a small call beside a running job."""

import asyncio
import functools
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import httpx
import numpy as np
import with_gradwire
from harness import heading, row, seconds, server
from round_trips import HEADERS, POINT, small_session
from websockets.asyncio.client import connect
from workloads import classifier

import gradwire as gw
from gradwire_server.protocol.codecs import MSGPACK, decode, encode_msgpack
from gradwire_server.protocol.messages import CHANNEL

COUNTS = (1, 2, 4, 8, 16)
SPAN = 0.5
ROUNDS = 5


def _gradient(client: gw.Client) -> Callable[[], object]:
    session = small_session(client)
    return lambda: session.backward("loss", inputs={"w": POINT})


def _step(client: gw.Client) -> Callable[[], object]:
    session = with_gradwire.session(client, classifier([256, 256, 10], 512))
    return lambda: session.step("loss")


CALLS = {"Rosenbrock's gradient": _gradient, "A step of 256-256-10, batch 512": _step}


def _caller(url: str, orders: Any) -> None:
    """Makes the call that it is told to, for SPAN, and says how many it made."""
    with gw.connect(url) as client:
        calls = {name: make(client) for name, make in CALLS.items()}
        while order := orders.recv():
            name, start = order
            time.sleep(max(0, start - time.monotonic()))
            orders.send(next(n for n in itertools.count() if calls[name]() and time.monotonic() > start + SPAN))


def processes(url: str) -> None:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(max(COUNTS))]
    for _, far in pipes:
        context.Process(target=_caller, args=(url, far), daemon=True).start()

    def rate(name: str, count: int) -> float:
        start = time.monotonic() + 0.05
        for near, _ in pipes[:count]:
            near.send((name, start))
        return sum(near.recv() for near, _ in pipes[:count]) / SPAN

    for name in CALLS:
        _report(f"{name}, a process each", functools.partial(rate, name))
    for near, _ in pipes:
        near.send(None)


def connections(client: gw.Client) -> None:
    """All from one process, so that the callers' own interpreters do not crowd the server off its cores."""
    body = {"of": "loss", "inputs": {"w": POINT}}
    paths = [f"/v1/sessions/{small_session(client).id}/backward" for _ in range(max(COUNTS))]

    async def calls(path: str, end: float) -> int:
        request, count = encode_msgpack({"method": "POST", "path": path, "body": body}), 0
        async with connect(client.url.replace("http", "ws") + CHANNEL, compression=None, proxy=None) as channel:
            while time.monotonic() < end:
                await channel.send(request)
                count += decode(await channel.recv(), MSGPACK)["status"] == 200
        return count

    async def rate(count: int) -> float:
        end = time.monotonic() + SPAN
        return sum(await asyncio.gather(*(calls(path, end) for path in paths[:count]))) / SPAN

    _report("Rosenbrock's gradient, connections of one process", lambda count: asyncio.run(rate(count)))


def _report(name: str, rate: Callable[[int], float]) -> None:
    rate(max(COUNTS))
    rates = np.median([[rate(count) for count in COUNTS] for _ in range(ROUNDS)], axis=0)
    row(name, *rates, rates[-1] / max(rates[:-1]))


def latency(client: gw.Client) -> None:
    small, own = small_session(client), with_gradwire.session(client, classifier([64, 128, 10], 32))
    large = with_gradwire.session(client, classifier([784, 512, 512, 10], 256))
    body = encode_msgpack({"of": "loss", "inputs": {"w": POINT}})
    forward = encode_msgpack({"outputs": ["loss"]})

    def median(call: Callable[[], object]) -> float:
        """With pauses, so that calls arrive at any moment of a job's slice."""
        return statistics.median(time.sleep(0.002) or seconds(call) for _ in range(60))

    with httpx.Client(base_url=f"{client.url}/v1/sessions", headers=HEADERS, trust_env=False) as http:
        cases = {
            "Another session, by httpx": (large, lambda: http.post(f"{small.id}/backward", content=body)),
            "Another session, by the Python client": (large, lambda: small.backward("loss", inputs={"w": POINT})),
            "The job's own small model, by httpx": (own, lambda: http.post(f"{own.id}/forward", content=forward)),
            "The same by the Python client": (own, lambda: own.forward("loss")),
            "A bias of the job's own large model, by httpx": (
                large,
                lambda: http.get(f"{large.id}/tensors?names=layer2_bias"),
            ),
        }
        heading(["Median µs of a small call", "Idle", "Beside a job", "Ratio"])
        for name, (busy, call) in cases.items():
            times = []
            for _ in range(ROUNDS):
                idle, job = median(call), busy.start_training("loss", steps=10**9)
                times.append((idle, median(call)))
                job.cancel()
            idle, beside = np.median(times, axis=0) * 1e6
            row(name, idle, beside, beside / idle)


def main() -> None:
    with server() as client:
        latency(client)
        heading(["Calls a second, by number of callers", *map(str, COUNTS), "16 against the best"])
        connections(client)
        processes(client.url)


if __name__ == "__main__":
    main()
