"""Jobs. A caller who waits for one holds no thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from gradwire_engine.core.errors import BusyError
from gradwire_server.protocol import messages as m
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


@endpoint("GET", JOB)
async def read_job(session: Session, job: str, query: m.Waiting, offload: Offload) -> m.JobInfo:
    """A job's progress, or its result."""
    return await _waited(await offload(lambda: session.keeper.job(job)), query.wait)


@endpoint("GET", f"{JOB}/events")
async def follow_job(session: Session, job: str, offload: Offload) -> Events:
    """The job as server-sent events: `progress` five times a second, and at last one named for its status."""
    found = await offload(lambda: session.keeper.job(job))

    async def stream() -> AsyncIterator[tuple[str, m.JobInfo]]:
        while not found.is_over:
            yield "progress", found.info
            await _waited(found, 0.2)
        if (info := found.info).status != "running":  # else the server is stopping, and the job will go on later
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
