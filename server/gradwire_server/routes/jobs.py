"""Jobs. A caller who waits for one holds no thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from gradwire_server.protocol import messages as m
from gradwire_server.routes.table import SESSION, Events, endpoint
from gradwire_server.sessions.jobs import Job
from gradwire_server.sessions.session import Session

JOB = f"{SESSION}/jobs/{{job}}"


async def _waited(job: Job, seconds: float) -> m.JobInfo:
    ended, loop = asyncio.Event(), asyncio.get_running_loop()
    with job.on_end(lambda: loop.call_soon_threadsafe(ended.set)), suppress(TimeoutError):
        await asyncio.wait_for(ended.wait(), seconds)
    return job.info


@endpoint("POST", f"{SESSION}/jobs", 201)
async def start_job(session: Session, body: m.NewJob, query: m.Waiting) -> m.JobInfo:
    """Start a job. While it runs, reads go on and other changes are refused."""
    return await _waited(await asyncio.to_thread(session.start, body.root), query.wait)


@endpoint("GET", JOB)
async def read_job(job: Job, query: m.Waiting) -> m.JobInfo:
    """A job's progress, or its result."""
    return await _waited(job, query.wait)


@endpoint("GET", f"{JOB}/events")
async def follow_job(job: Job) -> Events:
    """The job as server-sent events: `progress` five times a second, and at last one named for its status."""

    async def stream() -> AsyncIterator[tuple[str, m.JobInfo]]:
        info = job.info
        while info.status == "running":
            yield "progress", info
            info = await _waited(job, 0.2)
        yield info.status, info

    return Events(stream())


@endpoint("DELETE", JOB)
def cancel_job(job: Job) -> m.JobInfo:
    """Cancel a job. It keeps the steps that it has made."""
    job.cancel()
    return job.info
