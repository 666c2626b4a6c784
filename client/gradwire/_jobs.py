"""The client's handle on a job: a training run, a search or a sampler that goes on in the server's background."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradwire._calls import Awaiting, Blocking, remote_call
from gradwire._fits import Fit, Minimum
from gradwire._posteriors import Posterior
from gradwire._progress import progress_display
from gradwire._transport import Transport
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.solvers.base import Draws, JobResult
from gradwire_engine.solvers.least_squares import FitResult
from gradwire_engine.solvers.minimize import MinimizeResult
from gradwire_engine.solvers.sample import SampleResult
from gradwire_engine.solvers.train import TrainResult
from gradwire_server.protocol.messages import JobInfo
from gradwire_server.protocol.serialization import Ref

_POLL_SECONDS = 0.2


class BaseJob:
    """The calls of `Job` and `AsyncJob`."""

    def __init__(self, transport: Transport, session_path: str, info: JobInfo, name_of: Callable[[Ref], str]) -> None:
        self._transport = transport
        self._path = f"{session_path}/jobs/{info.id}"
        self._name_of = name_of
        self.info = info
        """The job's status and progress, as the server last reported them."""

    @property
    def id(self) -> str:
        """The job's id, with which `session.job` finds it again."""
        return self.info.id

    @remote_call
    async def refresh(self, wait: float = 0) -> JobInfo:
        """Update `info` and return it, after waiting up to `wait` seconds for the job to end."""
        self.info = JobInfo.read(await self._transport.send("GET", self._path, query={"wait": wait}))
        return self.info

    @remote_call
    async def cancel(self) -> JobInfo:
        """Stop the job. The session keeps the steps that the job has made."""
        self.info = JobInfo.read(await self._transport.send("DELETE", self._path))
        return self.info

    @remote_call
    async def result(self, *, progress: bool | None = None) -> TrainResult | Minimum | Fit | Posterior | JobResult:
        """Wait for the job to end, and return its result.

        A failed job raises its error, and a cancelled one returns what it had reached. `progress` turns the progress
        bar on or off; by default it is shown in a terminal or a notebook.
        """
        with progress_display(self.info, progress) as update:
            while self.info.status == "running":
                info = await BaseJob.refresh.coroutine(self, _POLL_SECONDS)
                update(info.progress)
        if self.info.error:
            raise self.info.error.error()
        result = self.info.result
        if result is None:
            raise GradwireError("the job was cancelled before it had a result", code="cancelled")
        if isinstance(result, FitResult):
            return Fit.of(result, self._name_of)
        if isinstance(result, MinimizeResult):
            return Minimum.of(result, self._name_of)
        if isinstance(result, SampleResult):
            return Posterior.of(
                result, Draws.read(await self._transport.send("GET", f"{self._path}/draws")), self._name_of
            )
        return result

    @remote_call
    async def delete_draws(self) -> None:
        """Free the session's memory of a `sample` job's draws. `info` keeps the summary."""
        await self._transport.send("DELETE", f"{self._path}/draws")

    async def _result_or_cancel(self, progress: bool | None) -> Any:
        """Wait for the result, and cancel the job if the wait is interrupted, since the user has no handle to do so."""
        try:
            return await BaseJob.result.coroutine(self, progress=progress)
        finally:
            if self.info.status == "running":
                with suppress(GradwireError):
                    await BaseJob.cancel.coroutine(self)


class Job(BaseJob, Blocking):
    """A job on the server. `session.start_training` and `session.job` return one."""


class AsyncJob(BaseJob, Awaiting):
    """A `Job` whose calls are awaited."""
