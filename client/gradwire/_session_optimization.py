"""The calls that move a session's parameters or explore them: optimizers, their steps, and jobs."""

import math
import reprlib
from contextlib import suppress
from typing import Any, Generic, TypeVar, Unpack
from urllib.parse import quote

from gradwire._calls import remote_call
from gradwire._fits import Fit, Minimum
from gradwire._jobs import BaseJob
from gradwire._options import (
    CallOptions,
    LeastSquaresOptions,
    MinimizeOptions,
    Refs,
    SampleOptions,
    TrainOptions,
    Values,
)
from gradwire._posteriors import Posterior
from gradwire._requests import as_list, build_body, find_tensors
from gradwire._results import Arrays, Step
from gradwire._session_requests import SessionRequests
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.solvers.train import Train, TrainResult
from gradwire_server.protocol.messages import JobInfo
from gradwire_server.protocol.problems import ConflictError
from gradwire_server.protocol.serialization import Ref

J = TypeVar("J", bound=BaseJob)


class OptimizationCalls(SessionRequests, Generic[J]):
    _job_type: type[J]

    # Optimizer steps

    @remote_call
    async def set_optimizer(
        self, optimizer: Optimizer, parameters: Refs | None = None, *, name: str | None = None
    ) -> None:
        """Set the optimizer for `parameters`, by default all trainable ones.

        If it replaces an optimizer of the same kind, for example to change the learning rate, the state is kept.
        With a `name`, it is a further optimizer with its own state, which `step` and `train` choose by that name.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"an optimizer is made like gw.optim.Adam(lr=0.01), and this is {reprlib.repr(optimizer)}")
        fields = optimizer.model_dump()
        if parameters is not None:
            fields["parameters"] = as_list(parameters)
        await self._request("PUT", "optimizer" if name is None else f"optimizers/{quote(name, safe='')}", **fields)

    @remote_call
    async def learning_rate(self, optimizer: str | None = None, *, group: int | None = None) -> float:
        """Return the scheduled rate of the next step: that of the main optimizer or a named one, or of one group."""
        query = {"optimizer": optimizer} if optimizer else None
        reply = await self._transport.send("GET", f"{self._path}/learning_rate", query=query)
        return float(reply["lr"] if group is None else reply["groups"][group])

    @remote_call
    async def delete_optimizer(self, name: str) -> None:
        """Delete a further optimizer, with its state."""
        await self._transport.send("DELETE", f"{self._path}/optimizers/{quote(name, safe='')}")

    @remote_call
    async def step(
        self,
        loss: Ref | None = None,
        *,
        gradients: Values | None = None,
        outputs: Refs = (),
        optimizer: str | None = None,
        if_version: int | None = None,
        **options: Unpack[CallOptions],
    ) -> Step:
        """Take one step of the optimizer. With neither `loss` nor `gradients`, it uses the accumulated gradients.

        Args:
            loss: The scalar to lower.
            gradients: Gradients that were computed elsewhere, by parameter, in place of a loss.
            outputs: Other nodes to compute, before the update.
            optimizer: The name of a further optimizer, to use in place of the main one.
            if_version: Raise `StaleError`, and change nothing, unless the session is at this version.
        """
        fields = {"loss": loss, "gradients": gradients, "outputs": as_list(outputs), "optimizer": optimizer}
        reply = await self._request("POST", "step", **fields, if_version=if_version, **options)
        values = Arrays(reply["values"], self._table.name_of)
        loss_value = math.nan if loss is None else values[loss].item()
        return Step(loss_value, values, reply["gradient_norm"], reply["steps"], reply["version"])

    # Jobs

    @remote_call
    async def train(
        self,
        loss: Ref,
        optimizer: Optimizer | str | None = None,
        *,
        progress: bool | None = None,
        **options: Unpack[TrainOptions],
    ) -> TrainResult:
        """Train on the session's inputs for `steps` or `epochs`, and wait for the end. An interrupt cancels the job.

        Args:
            loss: The scalar to lower.
            optimizer: An optimizer to set first, or the name of a further one. Default: the session's current one.
            progress: Whether to show a progress bar. Default: only in a terminal or a notebook.
        """
        job = await OptimizationCalls.start_training.coroutine(self, loss, optimizer, **options)
        result: TrainResult = await job._result_or_cancel(progress)
        return result

    @remote_call
    async def start_training(
        self, loss: Ref, optimizer: Optimizer | str | None = None, **options: Unpack[TrainOptions]
    ) -> J:
        """Start the same job as `train`, and return a handle on it at once."""
        fields = {"kind": "train", "loss": loss, **options}
        await self._add_missing(find_tensors(fields))
        if isinstance(optimizer, str):
            fields["optimizer"] = optimizer
        elif optimizer is not None:
            # The options are validated first, so that a typo in them does not cost the session its old optimizer.
            Train.read(build_body(fields, self._table))
            await OptimizationCalls.set_optimizer.coroutine(self, optimizer)
        return self._make_job(await self._request("POST", "jobs", **fields))

    @remote_call
    async def minimize(self, loss: Ref, *, progress: bool | None = None, **options: Unpack[MinimizeOptions]) -> Minimum:
        """Minimise a scalar within bounds and constraints, and leave the parameters at the best point found.

        The search runs on the server, and an interrupt cancels it. `progress` is as for `train`.
        """
        job = self._make_job(await self._request("POST", "jobs", kind="minimize", loss=loss, **options))
        result: Minimum = await job._result_or_cancel(progress)
        return result

    @remote_call
    async def least_squares(
        self,
        residuals: Ref,
        *,
        predict: Ref | None = None,
        at: Values | None = None,
        level: float = 0.95,
        progress: bool | None = None,
        **options: Unpack[LeastSquaresOptions],
    ) -> Fit:
        """Minimise a node's sum of squares, and leave the parameters at the best point found.

        Args:
            residuals: A node of any shape. Divide it by the uncertainties, if they are known.
            predict: A node to compute at the solution, with its confidence band, for `Fit.prediction`.
            at: The inputs for which to compute `predict`. Default: the session's.
            level: The band's confidence level.
            progress: Whether to show a progress bar. Default: only in a terminal or a notebook.
        """
        band = None if predict is None else {"of": predict, "inputs": at, "level": level}
        reply = await self._request("POST", "jobs", kind="least_squares", residuals=residuals, predict=band, **options)
        result: Fit = await self._make_job(reply)._result_or_cancel(progress)
        return result

    @remote_call
    async def sample(
        self, log_density: Ref, *, progress: bool | None = None, **options: Unpack[SampleOptions]
    ) -> Posterior:
        """Draw from the distribution with this log density, by the No-U-Turn sampler. The parameters stay as they are.

        The chains run on the server, and an interrupt cancels them. `progress` is as for `train`. The session frees its
        copy of the draws once they are here; to keep them there, use `start_job("sample", ...)`.
        """
        job = self._make_job(await self._request("POST", "jobs", kind="sample", log_density=log_density, **options))
        result: Posterior = await job._result_or_cancel(progress)
        with suppress(ConflictError):  # Another caller has started a job since.
            await BaseJob.delete_draws.coroutine(job)
        return result

    @remote_call
    async def start_job(self, /, kind: str, **fields: Any) -> J:
        """Start a job of any kind, and return a handle on it at once.

        `fields` are those of the HTTP request, in which a tensor may stand for a node's name.
        """
        return self._make_job(await self._request("POST", "jobs", kind=kind, **fields))

    @remote_call
    async def job(self, job_id: str) -> J:
        """Return one of the session's jobs by its id."""
        return self._make_job(await self._transport.send("GET", f"{self._path}/jobs/{quote(job_id, safe='')}"))

    def _make_job(self, reply: object) -> J:
        return self._job_type(self._transport, self._path, JobInfo.read(reply), self._table.name_of)
