"""Data-parallel training on a cluster.

Each remote worker computes the gradients' partial sums over one shard of a batch. This process adds them up, and takes
the optimizer's step.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import NonFiniteError, attach_node
from gradwire_engine.model.binding import Minibatch
from gradwire_engine.model.execution import get_binding, get_program, run_program
from gradwire_engine.model.feed import MINIBATCH_ROWS, Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import BackwardQuery, gradient_key
from gradwire_engine.model.steps import apply_gradients
from gradwire_engine.model.tracing import Results, Trace, value_key
from gradwire_engine.runtime.remote import RemoteExecutor, split_evenly
from gradwire_engine.solvers.base import SolverState, WriteLockFactory
from gradwire_engine.solvers.train import Train
from gradwire_engine.solvers.training.batches import BatchSampler
from gradwire_engine.solvers.training.trainer import Trainer
from gradwire_engine.transforms.sharding import Shard, partial_sums


@dataclass(frozen=True)
class ShardBackwardQuery(BackwardQuery):
    """One shard's terms of the values and the gradients. All shards' results add up to those of `BackwardQuery`."""

    shard: Shard = field(kw_only=True)

    def plan(self, trace: Trace) -> Plan:
        rows = trace.placeholder(MINIBATCH_ROWS, (self.shard.rows,), "int64")
        return super().plan(trace).transform(lambda results: partial_sums(results, rows, self.shard))


class _JobData(NamedTuple):
    """What each worker receives once for the whole job."""

    model: Model
    feed: Feed
    over: str


class _StepData(NamedTuple):
    """What each worker receives for every step."""

    parameters: Mapping[str, Array]
    random_key: tuple[int, int]
    rows: Array


def _compute_shard(job: _JobData, step: _StepData, query: ShardBackwardQuery) -> Results:
    """Run on a remote worker."""
    feed = job.feed._replace(inputs={**step.parameters, **job.feed.inputs}, key=step.random_key)
    program = get_program(job.model, query, feed, minibatch=Minibatch(job.over, len(step.rows)))
    return run_program(job.model, program, feed, {MINIBATCH_ROWS: step.rows})


class ShardedTrainer(Trainer):
    """A step runs locally instead if it has sparse tables, running statistics, `check_finite` or only one row."""

    def __init__(self, model: Model, settings: Train, state: SolverState | None, executor: RemoteExecutor) -> None:
        super().__init__(model, settings, state)
        self._executor = executor
        self._job_data_handle: object = None
        inputs = next(iter(self._programs.values())).inputs
        # The optimizer keeps a step counter for exactly those parameters that it updates.
        self._updated = tuple(slot.name for slot in inputs if slot.source == "state" and slot.part == "step")
        written = {slot.name for slot, external in inputs.items() if external.written and slot.source == "resident"}
        has_running_statistics = written != set(self._updated)
        has_sparse_tables = any(slot.source == "dirty" for slot in inputs)
        row_count = dict(get_binding(model, self._query, self._feed).sizes).get(settings.over, 0)
        self._shard_sampler: BatchSampler | None = None
        """None if no step can be sharded."""
        if row_count > 1 and not (has_running_statistics or has_sparse_tables or settings.check_finite):
            self._shard_sampler = self._sampler or BatchSampler(np.arange(row_count), row_count, None)

    def _take_steps(self, write_lock: WriteLockFactory) -> None:
        if self._shard_sampler:
            (rows,) = self._shard_sampler.take(self._steps, 1)
            if len(rows) > 1:
                self._take_sharded_step(rows, write_lock)
                return
            self._steps_per_burst = 1  # the batch after this single row may be sharded again
        super()._take_steps(write_lock)

    def _take_sharded_step(self, rows: Array, write_lock: WriteLockFactory) -> None:
        with self._errors_name_step():
            totals = self._sum_shards(rows)
            curves = [totals[value_key(name)].ravel() for name in self._recorded_nodes]
            if not np.isfinite(curves[0]).all():
                raise attach_node(self._settings.loss, NonFiniteError("the loss is not finite"))
            with write_lock():
                gradients = {name: totals[gradient_key(name)] for name in self._updated}
                apply_gradients(self._model, gradients, Feed(), optimizer=self._settings.optimizer)
                self._record(curves)

    def _sum_shards(self, rows: Array) -> dict[ResultKey, Array]:
        """Compute the loss, the metrics and the gradients of one batch on the workers."""
        model, settings = self._model, self._settings
        if self._job_data_handle is None:
            self._job_data_handle = self._executor.put(_JobData(model.without_optimizer(), self._feed, settings.over))
        seed, first_counter = self._feed.key
        parameters = {name: model.tensors[name] for name in self._updated}
        step = _StepData(parameters, (seed, first_counter + self._steps), rows)
        queries = [
            ShardBackwardQuery(
                settings.loss, self._updated, tuple(settings.metrics), shard=Shard(start, stop, len(rows))
            )
            for start, stop in split_evenly(len(rows), min(settings.workers or 1, len(rows)))
        ]
        parts = list(self._executor.map(_compute_shard, self._job_data_handle, step, queries))
        with np.errstate(all="ignore"):
            return {key: np.asarray(functools.reduce(np.add, (part[key] for part in parts))) for key in parts[0]}
