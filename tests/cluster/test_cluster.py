"""Tests of the compose file's cluster, through nginx. With `--cluster`, the API's usual tests run on it too."""

import contextlib
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import numpy as np
import psutil
import psycopg
import pytest
import umbridge

import gradwire as gw
from support.cluster import KEY, NODE_BYTES, SHARED_MEMORY, Cluster
from support.graphs import CLIMB, COUNTER, assert_close, formulas, node
from support.postgres import held_commit
from support.server import ApiClient, assert_problem, eventually

SECONDS_TO_RECOVER = 30
NETWORK = [
    node("x", "input", shape=["batch", 8], value=np.random.default_rng(0).random((500, 8))),
    node("h", "Linear", "x", out_features=16),
    *formulas(loss="mean((sum(dropout(tanh(h), p=0.1), axis=1) - x[:, 0])^2)"),
]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(large_session="16MiB") as running:
        yield running


@pytest.fixture
def client(cluster):
    with gw.connect(cluster.url, api_key=KEY, retry_for=120) as connection:
        yield connection


def http_client(port, key=KEY):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=120)


@pytest.fixture
def api(cluster):
    with http_client(cluster.ports["nginx"]) as http:
        yield ApiClient(http)


def stored_column(cluster, column):
    """Return one column of the sessions table, by session id."""
    with psycopg.connect(cluster.database) as connection:
        return dict(connection.execute(f"SELECT id, {column} FROM sessions"))


def set_owner(cluster, session, host):
    with psycopg.connect(cluster.database) as connection:
        connection.execute("UPDATE sessions SET owner = %s WHERE id = %s", (host, session.id))


def ray_processes(cluster, title):
    """Return each worker node's processes that have this title.

    Tests call this in a loop, so it must be cheap: Ray's workers have a low priority, and would starve.
    """
    found = {name: [] for name in cluster.processes if name.startswith("ray-worker")}
    for name, processes in found.items():
        for process in psutil.Process(cluster.processes[name].pid).children(recursive=True):
            with contextlib.suppress(psutil.Error, IndexError):
                if process.cmdline()[0].startswith(f"ray::{title}"):
                    processes.append(process)
    return found


def all_hosts(cluster):
    return [*itertools.chain(*ray_processes(cluster, "Host").values())]


def busy_workers(cluster):
    """Return the Ray worker processes that are running a task."""
    return [*itertools.chain(*ray_processes(cluster, "_run_task").values())]


def replace_replicas(cluster, **settings):
    for name in {"api-1", "api-2"} & cluster.processes.keys():
        cluster.kill(name)
    cluster.start("api-1", **settings)


def fixed_point_loop(length, term="a"):
    """Return a graph that iterates h = sin(h) + `term`, which is as slow as `length` makes it."""
    loop = {"carry": {"h": 0}, "length": length, "next": {"h": "g"}, "body": formulas(g=f"sin(h) + {term}")}
    return [node("a", "parameter", value=1), node("loop", "scan", **loop)]


def test_each_object_store_fits_its_shared_memory(cluster):
    for name in cluster.processes.keys() - {"nginx"}:
        [raylet] = [process for process in cluster.members(name) if process.name() == "raylet"]
        options = dict(word.partition("=")[::2] for word in raylet.cmdline())
        assert options["--plasma_directory"] == "/dev/shm"
        assert SHARED_MEMORY / 2 < int(options["--object_store_memory"]) < SHARED_MEMORY


def test_an_idle_host_keeps_one_connection(cluster):
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'gradwire/%'"
    with psycopg.connect(cluster.database, autocommit=True) as connection:
        eventually(
            lambda: connection.execute(query).fetchone() == (3,), "each of the three hosts to hold one connection"
        )


def test_any_replica_serves_any_session_stream_and_model(cluster, api):
    with http_client(cluster.ports["api-1"]) as first, http_client(cluster.ports["api-2"]) as second:
        session = ApiClient(first).session(COUNTER, CLIMB)
        url = session("PUT", "/models/m", inputs=["w"], outputs=["loss"])["url"].replace(
            str(first.base_url), cluster.url
        )
        job = ApiClient(second, session.path)("POST", "/jobs", kind="train", loss="loss", steps=10**12)["id"]
    assert [umbridge.HTTPModel(url, "m")([[2]]) for _ in range(2)] == [[[-2]]] * 2
    with api.http.stream("GET", f"{session.path}/jobs/{job}/events") as stream:
        events = (line for line in stream.iter_lines() if line.startswith("event"))
        assert next(events) == "event: progress"
        fork = api("POST", f"{session.path}/fork")
        api("DELETE", f"{session.path}/jobs/{job}")
        assert [*events][-1] == "event: cancelled"
    assert api.at(fork["id"])("GET", "/tensors")["tensors"] == {"w": fork["steps"]}
    assert (
        api.at(fork["id"]).expect_error(409, "PUT", "/models/m", inputs=["w"], outputs=["loss"])["code"]
        == "model_exists"
    )
    with http_client(cluster.ports["nginx"], "other") as stranger:
        assert_problem(stranger.get(session.path), 404)
    for _ in range(2):
        api("DELETE", session.path, {"Idempotency-Key": "once"})
    assert api("GET", "/Info")["models"] == []


def test_calls_that_the_registry_delegates_keep_their_preconditions(api):
    session = api.session([*fixed_point_loop(10**7), *formulas(loss="(loop.h - 1000)^2")])
    first, again = (
        session("PUT", "/models/once", {"Idempotency-Key": "k"}, inputs=["a"], outputs=["loss"]) for _ in range(2)
    )
    assert first == again
    version = session("POST", "/jobs", kind="minimize", loss="loss")["version"]
    session.expect_error(412, "DELETE", "", {"If-Match": str(version - 1)})
    session("DELETE", "", {"If-Match": str(version)})  # this succeeds, although stopping the job raises the version
    assert_problem(session.send("GET"), 404)


def test_a_change_with_no_key_is_made_once_though_its_host_is_lost(cluster, api):
    session = api.session(COUNTER, CLIMB)
    for process in all_hosts(cluster):
        process.kill()
    assert [session("POST", "/step", loss="loss")["steps"] for _ in range(3)] == [1, 2, 3]
    eventually(lambda: len(all_hosts(cluster)) == 3, "the three hosts to restart")


def test_a_committed_change_succeeds_even_if_a_retry_of_it_fails(cluster, api):
    session, *others = (api.session(COUNTER, CLIMB, id=f"unanswered{k}") for k in range(8))
    hosts = all_hosts(cluster)
    flip_checksums = "UPDATE pieces SET checksum = ~checksum WHERE session = %s"
    with ThreadPoolExecutor(1) as pool, psycopg.connect(cluster.database, autocommit=True) as connection:
        with held_commit(cluster.database, lambda: pool.submit(session, "POST", "/step", loss="loss")) as step:
            for process in hosts:
                process.kill()
        connection.execute("DROP FUNCTION held CASCADE")
        connection.execute(flip_checksums, ["unanswered0"])
        assert stored_column(cluster, "steps")["unanswered0"] == 1
        assert [other("GET")["steps"] for other in others] == [0] * 7  # the hosts are back
        assert not wait([step], 5).done
        connection.execute(flip_checksums, ["unanswered0"])  # a second flip repairs the session
        assert step.result()["steps"] == session("GET")["steps"] == 1


def test_a_thousand_sessions_share_the_hosts(cluster, client):
    with ThreadPoolExecutor(4) as pool:
        losses = pool.map(lambda k: client.session(COUNTER, id=f"many{k}").forward("loss")["loss"], range(1000))
        assert list(losses) == [0] * 1000
    assert len([summary for summary in client.sessions() if summary.id.startswith("many")]) == 1000
    assert len(all_hosts(cluster)) == 3
    owners = {owner for name, owner in stored_column(cluster, "owner").items() if name.startswith("many")}
    assert owners == {"shared/0", "shared/1"}


def test_a_session_that_grows_large_moves_to_a_host_of_its_own_with_its_job(cluster, client, rng):
    data = rng.random(8_000_000)
    with client.session(COUNTER, node("data", "input", shape=["n"]), id="growing") as session:
        session.set_optimizer(gw.optim.SGD(lr=1))
        session.assign({"data": data})
        job = session.start_training("loss", steps=10**12)
        assert eventually(
            lambda: stored_column(cluster, "owner")["growing"].startswith("large/256"),
            "the session to move to a dedicated host",
        )
        steps = job.refresh().progress.steps
        eventually(lambda: job.refresh().progress.steps > steps, "the job to continue on its new host")
        max(all_hosts(cluster), key=lambda host: host.create_time()).kill()
        saved = stored_column(cluster, "steps")["growing"]
        eventually(lambda: stored_column(cluster, "steps")["growing"] > saved, "the job to resume without any call")
        assert job.cancel().result.steps == session.tensors()["w"]
        assert (session.tensors("data")["data"] == data).all()


def test_sharded_training_gives_the_result_of_one_worker_even_if_a_worker_is_lost(cluster, client):
    options = {"steps": 150, "batch_size": 64, "validation": 0.1}
    with client.session(NETWORK) as alone, client.session(NETWORK) as sharded:
        expected = alone.train("loss", gw.optim.Adam(), workers=1, **options)
        job = sharded.start_training("loss", gw.optim.Adam(), workers=2, **options)
        eventually(lambda: job.refresh().progress.steps > 5, "the job to make six steps")
        eventually(lambda: busy_workers(cluster), "a worker to start a task")[0].kill()
        assert_close(job.result().loss, expected.loss, 1e-9)
        assert_close(sharded.tensors()["h.weight"], alone.tensors()["h.weight"], 1e-9)


def test_a_large_batch_runs_on_both_nodes_even_if_a_worker_is_lost(cluster, client):
    points = np.linspace(0.1, 1, 40_000)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.forward, "loop.h", nodes=fixed_point_loop(40_000), inputs={"a": points}, batch=["a"])
        first = eventually(lambda: busy_workers(cluster), "a worker to start a task")[0]
        first.suspend()  # so that it cannot do all the work while the other node's worker is still starting
        try:
            eventually(
                lambda: any(
                    workers and first not in workers for workers in ray_processes(cluster, "_run_task").values()
                ),
                "the other node's worker to start a task",
            )
        finally:
            first.kill()
    found = call.result()["loop.h"]
    assert_close(found, np.sin(found) + points)


def test_jobs_on_two_hosts_keep_their_workers(cluster, client):
    sessions = [client.session(NETWORK, id=f"rival{k}") for k in range(8)]
    rivals = {stored_column(cluster, "owner")[session.id]: session for session in sessions}.values()
    jobs = [session.start_training("loss", gw.optim.Adam(), steps=300, workers=2) for session in rivals]
    seen = set()
    while any(job.refresh().status == "running" for job in jobs):
        seen.update(worker.pid for worker in busy_workers(cluster))
        assert len(seen) <= 8  # one per host and node, and one more for each that is fetching its model
    assert [job.result().steps for job in jobs] == [300, 300]


def test_a_long_batch_does_not_starve_a_small_job(cluster, client):
    with ThreadPoolExecutor(1) as pool, client.session(NETWORK) as small:
        points = {"a": np.linspace(0.1, 1, 40_000)}
        call = pool.submit(client.forward, "loop.h", nodes=fixed_point_loop(300_000), inputs=points, batch=["a"])
        eventually(lambda: len(busy_workers(cluster)) == 2, "both workers to start a task")
        assert small.train("loss", gw.optim.Adam(), steps=1, workers=2).steps == 1
        assert not call.done()


def test_a_wait_for_a_job_outlasts_its_move(cluster, api):
    table = node("w", "parameter", shape=[1_000_000], init={"kind": "ones"})  # it is large once it has Adam's state
    session = api.session([table, *formulas(loss="sum(w^2)")], {"kind": "adam"}, id="moving")
    assert session("POST", "/jobs?wait=100", kind="train", loss="loss", steps=2000)["result"]["steps"] == 2000
    assert stored_column(cluster, "owner")["moving"].startswith("large/")
    session("DELETE")


def test_chains_run_on_the_workers_and_give_the_draws_of_one_server(cluster, client):
    nodes = [*fixed_point_loop(20_000, "a"), *formulas(lp="-a^2 - sum(loop.h^2)")]
    options = {"seed": 1, "warmup": 200, "draws": 500}
    job = client.session(nodes).start_job("sample", log_density="lp", **options)
    eventually(lambda: len(busy_workers(cluster)) >= 2, "two workers to run chains")
    with gw.connect() as alone:
        np.testing.assert_array_equal(job.result().draws["a"], alone.session(nodes).sample("lp", **options).draws["a"])


def test_each_start_of_a_fit_has_its_own_outcome(client):
    x = np.linspace(0, 6, 40)
    fit = client.fit("y ~ sin(w * x)", {"x": x, "y": np.sin(3 * x)}, {"w": 1}, starts={"w": [1, 2.9, 5, 7]})
    assert [loss < 1e-20 for loss in fit.start_losses] == [False, True, False, False]


@pytest.mark.parametrize(
    "request_",
    [{"kind": "train", "steps": 1, "workers": 2}, {"kind": "minimize", "starts": {"a": np.arange(1000).tolist()}}],
    ids=["train", "starts"],
)
def test_cancelling_a_job_frees_its_workers(cluster, api, request_):
    """Uncancelled, the training step would take hours, and so would the thousand starts."""
    nodes = [
        *fixed_point_loop(10**11 if "steps" in request_ else 10**6, "stop_gradient(a) * x"),
        *formulas(loss="mean((loop.h - a)^2)"),
    ]
    session = api.session([*nodes, node("x", "input", shape=["batch"], value=[1, 2])], CLIMB)
    job = session("POST", "/jobs", loss="loss", **request_)["id"]
    try:
        eventually(lambda: all(ray_processes(cluster, "_run_task").values()), "every node to start a task")
        before = {worker: worker.cpu_times().user for worker in busy_workers(cluster)}
        eventually(
            lambda: sum(worker.cpu_times().user > then + 1 for worker, then in before.items()) >= 2,
            "two workers to compute for a second each",
        )
    finally:
        assert session("DELETE", f"/jobs/{job}")["status"] == "cancelled"
    eventually(lambda: not busy_workers(cluster), "the workers to become idle")
    session("DELETE")


def test_no_step_is_lost_or_doubled_whatever_is_killed(cluster, client):
    done = threading.Event()
    replies = [[] for _ in range(8)]  # for each client, the step counts that it has been told

    def step(number):
        with gw.connect(cluster.url, api_key=KEY, retry_for=120) as own:
            session = own.attach(f"stepped{number % 4}")
            while not done.is_set():
                replies[number].append(session.step("loss").steps)
            return replies[number]

    def recover_from(fault, seconds=SECONDS_TO_RECOVER):
        fault()
        start = time.monotonic()
        counts = [len(own) for own in replies]

        def has_recovered():
            assert not (errors := [run.exception() for run in runs if run.done()]), errors
            return all(len(own) >= count + 5 for own, count in zip(replies, counts, strict=True))

        eventually(has_recovered, f"every client to make five steps after {fault.__name__}", seconds=seconds)
        print(f"{fault.__name__}: back in {time.monotonic() - start:.1f} s")

    def busiest_node():
        hosts = ray_processes(cluster, "Host")
        return max(hosts, key=lambda name: len(hosts[name]))

    def kill_replica():
        cluster.kill("api-1")

    def kill_hosts():
        for process in ray_processes(cluster, "Host")[busiest_node()]:
            process.kill()

    def kill_node():
        cluster.kill(busiest_node())

    def restart_postgres():
        cluster.postgres.kill()
        cluster.postgres.start()

    def stall_node():
        stalled.extend(cluster.members(busiest_node()))
        for process in stalled:
            process.send_signal(signal.SIGSTOP)

    def wake_node():
        for process in stalled:
            with contextlib.suppress(Exception):
                process.send_signal(signal.SIGCONT)

    stalled = []
    sessions = [client.session(COUNTER, id=f"stepped{k}") for k in range(4)]
    for session in sessions:
        session.set_optimizer(gw.optim.SGD(lr=CLIMB["lr"]))
    trained = client.session(COUNTER)
    job = trained.start_training("loss", gw.optim.SGD(lr=1), steps=10**12)
    with ThreadPoolExecutor(8) as pool:
        runs = [pool.submit(step, number) for number in range(8)]
        try:
            eventually(lambda: all(replies), "every client to make a step")
            for fault in (kill_replica, kill_hosts, kill_node, restart_postgres):
                recover_from(fault)
            cluster.start("ray-worker-spare")
            for fault in (stall_node, wake_node):
                recover_from(fault, 2 * SECONDS_TO_RECOVER)  # a stall takes longer to notice than a crash
        finally:
            done.set()
            wake_node()
    for number, session in enumerate(sessions):
        steps = sorted(runs[number].result() + runs[number + 4].result())
        assert steps == list(range(1, len(steps) + 1))
        assert session.tensors()["w"] == len(steps)
    before = job.refresh().progress.steps
    eventually(lambda: job.refresh().progress.steps > before, "the job to continue after the failures")
    assert job.cancel().result.steps == trained.tensors()["w"]


def test_a_job_resumes_by_itself_when_all_of_ray_restarts(cluster, client):
    session = client.session(COUNTER)
    job = session.start_training("loss", gw.optim.SGD(lr=1), steps=10**12)
    for name in cluster.processes.keys() - {"nginx"}:
        cluster.kill(name)
    saved = stored_column(cluster, "steps")[session.id]
    for name in ("ray-head", "ray-worker-0", "api-1"):
        cluster.start(name)
    eventually(lambda: stored_column(cluster, "steps")[session.id] > saved, "the job to resume after Ray restarted")
    assert job.cancel().result.steps == session.tensors()["w"]


def test_a_replica_with_new_settings_replaces_the_hosts(cluster, client):
    sessions = [client.session(COUNTER, id=f"limited{k}") for k in range(8)]
    first, second = {stored_column(cluster, "owner")[session.id]: session for session in sessions}.values()
    replace_replicas(cluster, max_nodes=2, max_jobs=1)
    assert first.tensors()["w"] == 0
    with pytest.raises(gw.LimitError, match="the limit is 2"):
        first.add(formulas(third="w"))
    job = first.start_training("loss", gw.optim.SGD(lr=1), steps=10**12)
    with http_client(cluster.ports["api-1"]) as http:
        on_another_host = ApiClient(http).at(second.id)
        assert (
            on_another_host.expect_error(429, "POST", "/jobs", kind="minimize", loss="loss")["code"] == "too_many_jobs"
        )
    job.cancel()


def test_a_session_whose_host_asks_for_more_than_is_free_still_answers(cluster, client):
    session = client.session(COUNTER)
    set_owner(cluster, session, f"large/{10**15}/0")
    replace_replicas(cluster, max_nodes=3)
    assert session.tensors()["w"] == 0
    session.delete()
    eventually(lambda: len(all_hosts(cluster)) == 3, "the dedicated host to exit")


def test_a_host_whose_memory_others_took_starts_again_with_less(cluster, client):
    session = client.session(COUNTER)
    host = f"large/{NODE_BYTES}/0"
    set_owner(cluster, session, host)
    start_unschedulable_host = (
        "import ray; from gradwire_server.cluster.host import HostActor;"
        f"ray.init({cluster.ray!r}, namespace='gradwire');"
        f"HostActor.options(name={host!r}, lifetime='detached', memory={NODE_BYTES}).remote({host!r}, None);"
        f"ray.get_actor({host!r})"
    )
    replace_replicas(cluster, max_nodes=4)
    subprocess.run([sys.executable, "-c", start_unschedulable_host], env=cluster.environment(), check=True)
    assert session.tensors()["w"] == 0
    session.delete()


def test_a_host_that_exceeds_its_reservation_hands_over_its_largest_session(cluster, client):
    replace_replicas(cluster, hosts=1, large_session="1GiB")
    tables = [node("w", "parameter", shape=[megabytes << 17], init={"kind": "ones"}) for megabytes in (170, 180, 170)]
    sessions = [client.session(table, formulas(total="sum(w)")) for table in tables]
    for _ in ("before", "after"):
        assert [session.forward("total")["total"] for session in sessions] == [170 << 17, 180 << 17, 170 << 17]
        eventually(
            lambda: stored_column(cluster, "owner")[sessions[1].id].startswith("large/"),
            "the largest session to move to a dedicated host",
        )
    assert [stored_column(cluster, "owner")[session.id] for session in sessions[::2]] == ["shared/0"] * 2


def test_a_worker_is_healthy_only_while_the_head_counts_it(cluster):
    assert not cluster.is_healthy("ray-worker-late")
    cluster.start("ray-worker-late")
    assert cluster.is_healthy("ray-worker-late")
    cluster.kill("ray-worker-late")
    eventually(lambda: not cluster.is_healthy("ray-worker-late"), "the killed worker to be reported unhealthy")
    assert cluster.is_healthy("ray-head")
