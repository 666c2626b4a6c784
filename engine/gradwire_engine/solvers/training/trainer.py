"""The training loop.

A small model's step takes less time than a call from Python. So the loop takes steps in bursts: each worker makes one
call to the runner for a whole burst, and the bursts grow until one lasts `_SECONDS_PER_BURST`. Between bursts, the loop
releases the write lock, saves if a save is due, and scores the held-out rows if a check is due.
"""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass

import numpy as np

from gradwire_engine.compiler.program import Execution, Program
from gradwire_engine.core.cancellation import Cancelled
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError, GraphError, suggestion
from gradwire_engine.model.binding import Minibatch
from gradwire_engine.model.execution import get_binding, get_program
from gradwire_engine.model.feed import MINIBATCH_ROWS, RANDOM_KEY, SCHEDULE_POSITION, Slot
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import check_scalar
from gradwire_engine.model.steps import LossStep
from gradwire_engine.model.tracing import value_key
from gradwire_engine.solvers.base import (
    LearningCurves,
    Outcome,
    Progress,
    SaveIfDue,
    Solver,
    SolverState,
    WriteLockFactory,
)
from gradwire_engine.solvers.train import MAX_WORKERS, Train, TrainResult
from gradwire_engine.solvers.training.batches import BatchSampler
from gradwire_engine.solvers.training.history import TrainingHistory
from gradwire_engine.solvers.training.validation import Validator, split_rows

_SECONDS_PER_BURST = {"synchronous": 0.05, "hogwild": 0.004}
"""A synchronous burst pauses when a reader waits. Hogwild's interleaved steps cannot, so its bursts are short."""
_MAX_BURST_GROWTH = 16

_hogwild_threads = ThreadPoolExecutor(MAX_WORKERS, "gradwire-hogwild")


@dataclass
class _Burst:
    """Consecutive steps that run the same program."""

    program: Program
    executions: list[Execution]
    """One for each hogwild worker, or a single one for synchronous training."""
    seconds: float = 0.0
    """How long the burst has run so far, without its pauses."""


class Trainer(Solver):
    def __init__(self, model: Model, settings: Train, state: SolverState | None = None) -> None:
        for name in settings.metrics:
            check_scalar(model.graph, name, "a metric")
        self._model = model
        self._settings = settings
        self._recorded_nodes = settings.loss, *settings.metrics
        self._feed = model.feed(settings, is_change=True, training=True)
        if state:
            self._feed = self._feed._replace(key=tuple(state["key"]))
        self._query = LossStep(tuple(settings.metrics), model.optimizer_state.rule(settings.optimizer), settings.loss)
        self._sampler: BatchSampler | None = None
        """None if each step sees all rows."""
        self._validator: Validator | None = None
        self._divide_rows()
        self._programs = self._compile_programs()

        steps_per_epoch = self._sampler.steps_per_epoch if self._sampler else 1
        self._total_steps = settings.steps or (settings.epochs or 0) * steps_per_epoch
        held_out = settings.held_out
        self._steps_per_check = (held_out.every or steps_per_epoch) if held_out else self._total_steps
        self._executions_per_burst = (settings.workers or 1) if settings.parallel == "hogwild" else 1
        self._steps_per_burst = 1
        self._burst: _Burst | None = None

        self._steps = 0
        self._loss: float | None = None
        self._history = TrainingHistory(settings.metrics)
        if state:
            self._load_state(state)

    def _divide_rows(self) -> None:
        """Create the sampler and the validator, if the request needs them."""
        settings = self._settings
        sizes = dict(get_binding(self._model, self._query, self._feed).sizes)
        if settings.batch_size is None and settings.held_out is None:
            return
        if settings.over not in sizes:
            raise GraphError(
                f"rows are counted along the size {settings.over!r}, but no input that the loss needs has it "
                f"in its shape{suggestion(settings.over, sizes)}",
                code="unknown_size",
            )
        row_count = sizes[settings.over]
        batch_size = settings.batch_size or row_count
        shuffle_key = self._feed.key if settings.shuffle else None
        if settings.held_out:
            split = split_rows(row_count, settings.held_out, self._model.seed if settings.shuffle else None)
            self._sampler = BatchSampler(split.training, batch_size, shuffle_key)
            self._validator = Validator(self._model, settings, self._feed, split.held_out)
        elif batch_size < row_count:
            self._sampler = BatchSampler(np.arange(row_count), batch_size, shuffle_key)

    def _compile_programs(self) -> dict[int | None, Program]:
        """Return the step's program for each batch size. The key None stands for all rows."""
        if self._sampler is None:
            return {None: get_program(self._model, self._query, self._feed)}
        return {
            size: get_program(self._model, self._query, self._feed, minibatch=Minibatch(self._settings.over, size))
            for size in self._sampler.batch_sizes
        }

    # The solver's interface

    def run(self, write_lock: WriteLockFactory, save_if_due: SaveIfDue) -> Outcome[TrainResult]:
        with suppress(Cancelled):
            while not self._is_finished:
                save_if_due()
                if self._is_check_due:
                    self._validate(write_lock)
                else:
                    self._take_steps(write_lock)
        return Outcome(self._result(), cancelled=not self._is_finished)

    def finish_after_error(self, write_lock: WriteLockFactory) -> TrainResult:
        return self._result()

    def progress(self) -> Progress:
        validation = self._validator.latest if self._validator else None
        return Progress(steps=self._steps, total=self._total_steps, loss=self._loss, validation=validation)

    def learning_curves(self) -> LearningCurves:
        return LearningCurves(self._history.points(), self._validator.points if self._validator else [])

    def state(self) -> SolverState:
        return {
            "key": self._feed.key,
            "steps": self._steps,
            "loss": self._loss,
            "history": self._history.state(),
            "validation": self._validator.state() if self._validator else None,
        }

    def _load_state(self, state: SolverState) -> None:
        self._steps = state["steps"]
        self._loss = state.get("loss")
        self._history.load_state(state["history"])
        if self._validator:
            self._validator.load_state(state["validation"])

    def _result(self) -> TrainResult:
        validator = self._validator
        return TrainResult(
            steps=self._steps,
            loss=math.nan if self._loss is None else self._loss,
            history=self._history.points(),  # type: ignore[arg-type]
            validation=validator.points if validator else [],
            best=validator.best if validator else None,
            stopped_early=self._is_finished and self._steps < self._total_steps,
        )

    # Validation checks

    @property
    def _is_finished(self) -> bool:
        if self._validator and self._validator.should_stop_early:
            return True
        return self._steps == self._total_steps and not self._is_check_due

    @property
    def _is_check_due(self) -> bool:
        if self._validator is None:
            return False
        last_checked = self._validator.latest.step if self._validator.latest else 0
        if self._steps == last_checked:
            return False
        return self._steps % self._steps_per_check == 0 or self._steps == self._total_steps

    def _validate(self, write_lock: WriteLockFactory) -> None:
        assert self._validator is not None
        with write_lock():
            self._validator.check(self._steps)
            if self._is_finished:
                self._validator.restore_best()

    # Steps

    def _take_steps(self, write_lock: WriteLockFactory) -> None:
        with write_lock(), self._errors_name_step(), self._model.optimizer_state.rollback_on_error():
            self._advance_burst()

    @contextmanager
    def _errors_name_step(self) -> Iterator[None]:
        try:
            yield
        except GradwireError as error:
            error.detail = f"training stopped at step {self._steps + 1}, which changed nothing: {error.detail}"
            raise

    def _advance_burst(self) -> None:
        """Run the current burst, or a new one, until it ends, pauses or fails. A step that fails changes nothing."""
        burst = self._burst = self._burst or self._plan_burst()
        model = self._model
        arrays = model.program_inputs(burst.program, self._feed, model.optimizer_state.step_inputs(self._query.rule))
        already_completed = [execution.completed for execution in burst.executions]
        own, *others = burst.executions

        start = time.perf_counter()
        if self._settings.parallel == "synchronous":
            errors = [own.advance(arrays, model.backend.pool, self._settings.workers, pausing=True)]
        else:
            futures = [_hogwild_threads.submit(copy_context().run, other.advance, arrays, None) for other in others]
            errors = [own.advance(arrays, None), *(future.result() for future in futures)]
        burst.seconds += time.perf_counter() - start

        # Steps that completed have changed the model, so they are counted even if a later one failed.
        for execution, first in zip(burst.executions, already_completed, strict=True):
            if execution.completed > first:
                model.optimizer_state.count_steps(self._query.rule, execution.completed - first)
                new = slice(first, execution.completed)
                self._record([execution.results[value_key(name)][new].ravel() for name in self._recorded_nodes])
        for error in errors:
            if error:
                raise error
        if own.completed == own.passes:
            self._adapt_burst_size(burst)
            self._burst = None

    def _adapt_burst_size(self, finished: _Burst) -> None:
        """Size the next burst by this one's speed, unless this one was cut short and still ended in time."""
        steps = sum(execution.completed for execution in finished.executions)
        target_seconds = _SECONDS_PER_BURST[self._settings.parallel]
        if steps == self._steps_per_burst or finished.seconds > target_seconds:
            steps_in_target = int(self._executions_per_burst * target_seconds * steps / finished.seconds)
            self._steps_per_burst = max(self._executions_per_burst, min(_MAX_BURST_GROWTH * steps, steps_in_target))

    def _plan_burst(self) -> _Burst:
        """Prepare the next steps, which end no later than the next check. Hogwild workers get them round-robin."""
        steps_to_check = self._steps_per_check - self._steps % self._steps_per_check
        steps = min(self._steps_per_burst, self._total_steps - self._steps, steps_to_check)
        if self._sampler:
            rows = self._sampler.take(self._steps, steps)
            steps, batch_size = rows.shape
            program = self._programs[batch_size]
            streams = self._counter_streams(program, steps) | {MINIBATCH_ROWS: rows}
        else:
            program = self._programs[None]
            streams = self._counter_streams(program, steps)
        stride = self._executions_per_burst
        executions = [
            Execution(program, len(range(k, steps, stride)), {slot: x[k::stride] for slot, x in streams.items()})
            for k in range(min(stride, steps))
        ]
        return _Burst(program, executions)

    def _counter_streams(self, program: Program, steps: int) -> dict[Slot, Array]:
        """Return the random key and the schedule's position for each of the next steps, if the program reads them."""
        streams: dict[Slot, Array] = {}
        if RANDOM_KEY in program.inputs:
            seed, first_counter = self._feed.key
            counters = first_counter + self._steps + np.arange(steps)
            streams[RANDOM_KEY] = np.column_stack([np.full(steps, seed), counters])
        if SCHEDULE_POSITION in program.inputs:
            position = self._model.optimizer_state.positions[self._query.rule.name]
            streams[SCHEDULE_POSITION] = position + np.arange(steps, dtype=np.float64)
        return streams

    def _record(self, curves: Sequence[Array]) -> None:
        """Count some finished steps, given their losses and then each of their metrics."""
        losses = curves[0]
        self._steps += len(losses)
        self._loss = float(losses[-1])
        self._history.add(curves)
