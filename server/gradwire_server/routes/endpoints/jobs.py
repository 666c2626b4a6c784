"""The endpoints for jobs. Those that wait are coroutines, so a waiting caller holds no thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from gradwire_engine.core.errors import BusyError, GradwireError, unknown_name_error
from gradwire_engine.solvers.base import Draws
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.params import DrawParams, WaitParams
from gradwire_server.routes.table import SESSION, Events, Offload, Subrequest, endpoint
from gradwire_server.sessions.jobs import BackgroundJob
from gradwire_server.sessions.preconditions import AlreadyApplied, Preconditions
from gradwire_server.sessions.session import Session

JOB = f"{SESSION}/jobs/{{job}}"

_EVENT_SECONDS = 0.2


@endpoint("POST", f"{SESSION}/jobs", 201)
async def start_job(
    session: Session, preconditions: Preconditions, body: m.NewJob, query: WaitParams, offload: Offload
) -> m.JobInfo:
    """Start a job. While it runs, reads go on and other changes are refused."""

    def start() -> BackgroundJob:
        try:
            return session.start_job(preconditions, body.root)
        except AlreadyApplied as repeat:
            return session.get_job(repeat.reply["id"])

    return await _wait_for_end(await offload(start), query.wait)


@endpoint("GET", f"{SESSION}/jobs")
def list_jobs(session: Session) -> m.JobList:
    """List the running job and the ended jobs that are still kept."""
    return m.JobList(jobs=[m.JobSummary.read(dict(info.result or {}) | dict(info)) for info in session.list_jobs()])


@endpoint("GET", JOB)
async def read_job(session: Session, job: str, query: WaitParams, offload: Offload) -> m.JobInfo:
    """Read a job's progress, or its result."""
    found = session.running_job(job) or await offload(lambda: session.get_job(job))
    return await _wait_for_end(found, query.wait)


@endpoint("GET", f"{JOB}/history")
def read_history(session: Session, job: str) -> m.JobHistory:
    """Read a training job's learning curves so far."""
    found = session.get_job(job)
    return session.read(lambda _: found.history())


@endpoint("GET", f"{JOB}/draws")
def read_draws(session: Session, job: str, query: DrawParams) -> Draws:
    """Read the draws of a `sample` job that has ended."""
    found = session.read_draws(job)
    if (names := query.name_list) is None:
        return found
    for name in names:
        if name not in found.draws:
            raise unknown_name_error("node", name, found.draws)
    return found.model_copy(update={"draws": {name: found.draws[name] for name in names}})


@endpoint("DELETE", f"{JOB}/draws")
def delete_draws(session: Session, job: str, preconditions: Preconditions) -> m.Changed:
    """Free the memory of a `sample` job's draws. Its summary stays."""
    return session.delete_draws(preconditions, job)


@endpoint("GET", f"{JOB}/events")
async def follow_job(subrequest: Subrequest) -> Events:
    """Follow a job as server-sent events: `progress` five times a second, and a last one named for its status."""
    first = await subrequest(read_job)

    async def stream() -> AsyncIterator[tuple[str, m.JobInfo]]:
        info = first
        # Once the response has begun it cannot report an error. It ends, and the caller's next request gets the error.
        with suppress(GradwireError):
            while info and info.status == "running":
                yield "progress", info
                info = await subrequest(read_job, wait=_EVENT_SECONDS)
            if info:
                yield info.status, info

    return Events(stream())


@endpoint("DELETE", JOB)
def cancel_job(session: Session, job: str) -> m.JobInfo:
    """Cancel a job. The session keeps the steps that the job has made."""
    found = session.get_job(job)
    found.stop()
    found.join()
    if found.info.status == "running":
        raise BusyError("the server is stopping; cancel the job when it is back", code="stopping")
    return found.info


async def _wait_for_end(job: BackgroundJob, seconds: float) -> m.JobInfo:
    ended, loop = asyncio.Event(), asyncio.get_running_loop()
    with job.on_end(lambda: loop.call_soon_threadsafe(ended.set)), suppress(TimeoutError):
        await asyncio.wait_for(ended.wait(), seconds)
    return job.info
