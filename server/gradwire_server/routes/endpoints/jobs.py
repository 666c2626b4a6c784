"""Jobs. A caller who waits for one holds no thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from gradwire_engine.core.errors import BusyError, GradwireError
from gradwire_server.protocol import messages as m
from gradwire_server.routes.dispatch import Ask
from gradwire_server.routes.offloading import Offload
from gradwire_server.routes.table import SESSION, Events, endpoint
from gradwire_server.sessions.jobs import Job
from gradwire_server.sessions.receipts import Repeated
from gradwire_server.sessions.session import Session
from gradwire_server.sessions.terms import Terms

JOB = f"{SESSION}/jobs/{{job}}"


async def _waited(job: Job, seconds: float) -> m.JobInfo:
    ended, loop = asyncio.Event(), asyncio.get_running_loop()
    with job.on_end(lambda: loop.call_soon_threadsafe(ended.set)), suppress(TimeoutError):
        await asyncio.wait_for(ended.wait(), seconds)
    return job.info


@endpoint("POST", f"{SESSION}/jobs", 201)
async def start_job(session: Session, terms: Terms, body: m.NewJob, query: m.Waiting, offload: Offload) -> m.JobInfo:
    """Start a job. While it runs, reads go on and other changes are refused."""

    def started() -> Job:
        try:
            return session.keeper.start_job(terms, body.root)
        except Repeated as repeated:
            return session.keeper.job(repeated.reply["id"])

    return await _waited(await offload(started), query.wait)


@endpoint("GET", f"{SESSION}/jobs")
def list_jobs(session: Session) -> m.JobList:
    """The running job, and those that have ended and are kept."""
    return m.JobList(jobs=[m.JobSummary.read(dict(info)) for info in session.keeper.jobs()])


@endpoint("GET", JOB)
async def read_job(session: Session, job: str, query: m.Waiting, offload: Offload) -> m.JobInfo:
    """A job's progress, or its result."""
    return await _waited(session.keeper.running(job) or await offload(lambda: session.keeper.job(job)), query.wait)


@endpoint("GET", f"{JOB}/history")
def read_history(session: Session, job: str) -> m.JobHistory:
    """A training job's curves so far."""
    found = session.keeper.job(job)
    return session.keeper.read(lambda _: found.history())


@endpoint("GET", f"{JOB}/events")
async def follow_job(ask: Ask) -> Events:
    """The job as server-sent events: `progress` five times a second, and at last one named for its status."""
    first = await ask(read_job)

    async def stream() -> AsyncIterator[tuple[str, m.JobInfo]]:
        info = first
        with suppress(GradwireError):  # the reply has begun, so a caller learns of that by asking again
            while info and info.status == "running":
                yield "progress", info
                info = await ask(read_job, wait=0.2)
            if info:
                yield info.status, info

    return Events(stream())


@endpoint("DELETE", JOB)
def cancel_job(session: Session, job: str) -> m.JobInfo:
    """Cancel a job. It keeps the steps that it has made."""
    found = session.keeper.job(job)
    found.stop()
    found.join()
    if found.info.status == "running":
        raise BusyError("the server is stopping; cancel the job when it is back", code="stopping")
    return found.info
