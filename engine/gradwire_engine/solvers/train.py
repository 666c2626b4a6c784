"""A training run. Each slice of it is one call to the runner, however many steps it holds."""

import time

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, suggestion
from gradwire_engine.model.model import Model
from gradwire_engine.model.stepping import POSITION, Descend
from gradwire_engine.model.tracing import KEY, ROWS, Cut
from gradwire_engine.solvers.batches import Batches
from gradwire_engine.solvers.history import History
from gradwire_engine.solvers.settings import Progress, Train, TrainResult

SLICE_SECONDS = 0.004


class Training:
    def __init__(self, model: Model, settings: Train) -> None:
        self._model, self._settings = model, settings
        self._context = model.context(settings.inputs, settings.training is not False, settings.seed, changes=True)
        self._query = Descend(settings.loss, (), model.rule)
        self._batches = self._cut_into_batches()
        cuts = [Cut(settings.over, size) for size in self._batches.sizes] if self._batches else [None]
        self._programs = {cut and cut.rows: model.program(self._query, self._context, cut) for cut in cuts}
        self._total = settings.steps or (settings.epochs or 0) * (self._batches.per_epoch if self._batches else 1)
        self._steps, self._pace = 0, 1
        self._loss: float | None = None
        self._history = History()

    @property
    def finished(self) -> bool:
        return self._steps == self._total

    def progress(self) -> Progress:
        return Progress(steps=self._steps, total=self._total, loss=self._loss)

    def result(self) -> TrainResult:
        return TrainResult(steps=self._steps, loss=self._loss, history=self._history.points())

    def advance(self) -> None:
        """Take about SLICE_SECONDS of steps, and at least one. A step that fails changes nothing."""
        count = min(self._pace, self._total - self._steps)
        rows = self._batches.take(self._steps, count) if self._batches else None
        program = self._programs[None if rows is None else rows.shape[1]]
        count = count if rows is None else len(rows)

        streams: dict[str, Array] = {} if rows is None else {ROWS: rows}
        if KEY in program.inputs:
            seed, first = self._context.key
            streams[KEY] = np.column_stack([np.full(count, seed), first + self._steps + np.arange(count)])
        if POSITION in program.inputs:
            streams[POSITION] = self._model.schedule_position + np.arange(count, dtype=np.float64)
        arrays = self._model.arrays(program, self._context, {})
        start = time.perf_counter()
        done, results, error = program.repeat(count, arrays, streams, self._model.team)
        self._pace = max(1, min(4 * self._pace, int(SLICE_SECONDS * count / (time.perf_counter() - start))))

        self._model.count_steps(done)
        self._steps += done
        if done:
            losses = results["values", self._settings.loss][:done].ravel()
            self._loss = float(losses[-1])
            self._history.add(losses)
        if error:
            error.detail = f"training stopped at step {self._steps + 1}, which changed nothing: {error.detail}"
            raise error

    def _cut_into_batches(self) -> Batches | None:
        """None if each step sees all rows."""
        settings, sizes = self._settings, self._model.sizes(self._query, self._context)
        if settings.batch_size is None:
            return None
        if settings.over not in sizes:
            raise GraphError(
                f"batch_size cuts inputs along the size {settings.over!r}, but no input that the loss needs has it "
                f"in its shape{suggestion(settings.over, sizes)}",
                code="unknown_size",
            )
        if settings.batch_size >= sizes[settings.over]:
            return None
        return Batches(
            np.arange(sizes[settings.over]), settings.batch_size, self._context.key if settings.shuffle else None
        )
