"""The server is killed at random moments, while clients step and a job runs."""

import asyncio
import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import numpy as np

import gradwire as gw
from support.graphs import COUNTER, formulas, node
from support.server import ApiClient, ServerProcess, eventually

NOISY = [
    node("w", "parameter", value=np.linspace(-1, 1, 50)),
    node("table", "parameter", shape=[2000, 8], init={"kind": "normal"}, sparse=True),
    node("ids", "input", shape=["n"], dtype="int64"),
    *formulas(loss="sum(cos(dropout(w, p=0.3) * 3)) + sum(sin(embedding(ids, table)))"),
]


def open_session(client, name, nodes, optimizer, **options):
    session = client.session(nodes, id=name, **options)
    session.set_optimizer(optimizer)
    return session


def noisy_step(session, number):
    return session.step("loss", inputs={"ids": np.random.default_rng(number).integers(0, 2000, 5)})


def test_no_step_is_lost_or_doubled(tmp_path, is_long):
    rng, stop = random.Random(0), threading.Event()

    def repeat_until_stopped(step):
        return [step(number) for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count())]

    async def step_asynchronously():
        async with gw.connect_async(server.url) as client:
            session, counts = await client.attach("shared"), []
            while not stop.is_set():
                counts.append((await session.step("loss")).steps)
            return counts

    with ServerProcess(tmp_path, log_level="error") as server, gw.connect(server.url) as client:
        shared, training = (open_session(client, name, COUNTER, gw.optim.SGD(lr=1)) for name in ("shared", "training"))
        noisy = open_session(client, "noisy", NOISY, gw.optim.Adam())
        job = training.start_training("loss", steps=10**12)
        with ThreadPoolExecutor(5) as pool:
            shared_steps = [pool.submit(repeat_until_stopped, lambda _: shared.step("loss").steps) for _ in range(3)]
            shared_steps.append(pool.submit(asyncio.run, step_asynchronously()))
            noisy_steps = pool.submit(repeat_until_stopped, lambda number: noisy_step(noisy, number).steps)
            try:
                for _ in range(100 if is_long else 3):
                    before = noisy.describe().steps
                    eventually(lambda: noisy.describe().steps > before + 10, "ten more steps")  # noqa: B023 - called at once
                    time.sleep(rng.uniform(0, 0.5))  # the random moment of the kill is what is tested
                    server.kill()
                    server.start()
            finally:
                stop.set()
        counts = sorted(count for future in shared_steps for count in future.result())
        assert counts == list(range(1, len(counts) + 1))
        assert shared.tensors()["w"] == shared.describe().steps == len(counts)

        twin = open_session(client, "twin", NOISY, gw.optim.Adam(), durable=False)
        assert noisy_steps.result() == [noisy_step(twin, number).steps for number in range(len(noisy_steps.result()))]
        for session in (noisy, twin):
            session.save(tmp_path / session.id)
        assert (tmp_path / "noisy").read_bytes() == (tmp_path / "twin").read_bytes()

        assert job.cancel().status == "cancelled"
        assert training.tensors()["w"] == training.describe().steps == job.info.progress.steps > 0
        print(f"\n{len(counts)} shared steps, {len(noisy_steps.result())} with dropout and a sparse table")


def test_sigterm_saves_the_last_step_of_a_job_and_answers_a_caller_who_waits_for_it(tmp_path):
    with (
        ServerProcess(tmp_path) as server,
        gw.connect(server.url, retry_for=0) as client,
        closing(HTTPConnection(server.url.removeprefix("http://"))) as waiter,
    ):
        job = open_session(client, "s", COUNTER, gw.optim.SGD(lr=1)).start_training("loss", steps=10**12)
        eventually(lambda: job.refresh().progress.steps, "the job's first step")
        waiter.request("GET", f"/v1/sessions/s/jobs/{job.info.id}?wait=600")
        # The server reads requests as they arrive. So once it has answered a later one, the waiter is waiting.
        httpx.get(f"{server.url}/healthz", trust_env=False).raise_for_status()
        server.process.terminate()
        reply = json.load(waiter.getresponse())
        assert (server.process.wait(), reply["status"]) == (0, "running")
        server.start()
        assert client.attach("s").describe().steps >= reply["progress"]["steps"] > 0
        assert job.cancel().status == "cancelled"


def test_a_sampler_that_is_killed_gives_the_draws_of_one_that_was_not(tmp_path):
    slow = [
        node("x", "parameter", value=0),
        node("slow", "scan", carry={"h": "x"}, length=4000, body=formulas(g="h + sin(h) / 1e6"), next={"h": "g"}),
        *formulas(lp="-slow.h^2"),
    ]
    request = {"kind": "sample", "log_density": "lp", "seed": 3, "chains": 2, "warmup": 100}
    with ServerProcess(tmp_path) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        session = ApiClient(http).session(slow)
        job = f"/jobs/{session('POST', '/jobs', **request, draws=10**6)['id']}"
        assert session.expect_error(409, "GET", f"{job}/draws")["code"] == "job_running"
        session("GET", f"{job}?wait=4")  # It saves after three seconds.
        server.kill()
        server.start()
        resumed_at = session("GET", job)["progress"]["steps"]
        assert resumed_at > 200
        eventually(lambda: session("GET", job)["progress"]["steps"] > resumed_at + 100, "the job to go on")
        cancelled = session("DELETE", job)["result"]
        assert "cancelled after" in cancelled["warnings"][-1]
        whole = session("POST", "/jobs?wait=60", **request, draws=cancelled["draws_per_chain"])
        assert session("GET", f"{job}/draws") == session("GET", f"/jobs/{whole['id']}/draws")


def test_no_change_to_a_serving_model_is_lost_or_doubled(tmp_path, is_long):
    rng, stop = random.Random(1), threading.Event()
    base = node("base", "parameter", shape=[40_000], init={"kind": "normal"}, requires_grad=False)
    nodes = [*NOISY, base, node("seen", "input", shape=["m"]), node("average", "parameter", value=np.zeros(50))]

    def evolve(session, number):
        session.append({"seen": [number]})
        with session.fork(durable=session.id == "live") as trial:
            trial.replace(formulas(blend=f"(average + w + base[{number}]) / 2", extra="2 * w"))
            trial.step("loss", inputs={"ids": [number, 1]}, optimizer="other" if number % 2 else None)
            trial.store({"average": "blend"})
            session.restore(trial)
        session.assign_rows("table", [1], number)
        session.remove("extra")

    def evolve_until_stopped():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            evolve(live, number)
            done.append(number)

    with ServerProcess(tmp_path, log_level="error") as server, gw.connect(server.url) as client:
        live, twin = (open_session(client, name, nodes, gw.optim.Adam()) for name in ("live", "twin"))
        for session in (live, twin):
            session.set_optimizer(gw.optim.SGD(momentum=0.9, groups=[{"parameters": ["w"], "lr": 0.1}]), name="other")
        done = []
        with ThreadPoolExecutor(1) as pool:
            evolving = pool.submit(evolve_until_stopped)
            try:
                for _ in range(50 if is_long else 3):
                    goal = len(done) + 2
                    eventually(lambda: len(done) >= goal or evolving.done(), "two more rounds")  # noqa: B023 - called at once
                    time.sleep(rng.uniform(0, 0.3))  # the random moment of the kill is what is tested
                    server.kill()
                    server.start()
            finally:
                stop.set()
        evolving.result()
        for number in done:
            evolve(twin, number)
        for session in (live, twin):
            session.save(tmp_path / session.id)
        assert (tmp_path / "live").read_bytes() == (tmp_path / "twin").read_bytes()
