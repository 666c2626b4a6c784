"""A model that many callers share: its version, its turns, its tapes and its job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from gradwire_engine.core.errors import GraphError, quote
from gradwire_engine.core.sizes import reported
from gradwire_engine.graph.export import op_of
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Context, Model
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.solvers.base import Solver
from gradwire_engine.solvers.train import Training
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.problems import ConflictError, NotFoundError
from gradwire_server.sessions.jobs import Job
from gradwire_server.sessions.recent import Recent, new_id
from gradwire_server.sessions.turns import Turns

Q = TypeVar("Q")
R = TypeVar("R")

KEPT_TAPES = 64
KEPT_JOBS = 32


class Session:
    def __init__(self, session_id: str, model: Model) -> None:
        self.id, self._model = session_id, model
        self.version = 1
        self.jobs = Recent[Job]("job", KEPT_JOBS)
        self._tapes = Recent[Context]("tape", KEPT_TAPES)
        self._turns = Turns()
        self._job: Job | None = None
        self._closed = False

    @property
    def graph(self) -> Graph:
        return self._model.graph

    def summary(self) -> m.SessionSummary:
        job = self._running_job()
        return m.SessionSummary(
            id=self.id,
            version=self.version,
            steps=self._model.descent.steps,
            dtype=self.graph.dtype,
            job=job.info.id if job else None,
        )

    def describe(self) -> m.SessionInfo:
        with self._turns.reading:
            summary, graph, optimizer = self.summary(), self.graph, self._model.descent.optimizer
        nodes = {
            name: m.NodeInfo(op=op, shape=reported(graph[name].shape), dtype=graph[name].dtype)
            for name, op in op_of(graph).items()
        }
        return m.SessionInfo.read(dict(summary, seed=self._model.seed, nodes=nodes, optimizer=optimizer))

    def document(self) -> m.NewSession:
        nodes = [declaration.fields for declaration in self.graph.declarations]
        return m.NewSession(nodes=nodes, dtype=self.graph.dtype, seed=self._model.seed)

    def extend(self, nodes: Sequence[object]) -> m.SessionInfo:
        with self._change():
            self._model.extend(nodes)
        return self.describe()

    def tensors(self, names: Sequence[str] | None) -> m.Resident:
        with self._turns.reading:
            return m.Resident(tensors=self._model.read(names), version=self.version)

    def assign(self, tensors: Mapping[str, object]) -> m.Changed:
        with self._change() as version:
            self._model.assign(tensors)
        return m.Changed(version=version)

    def grow(self, rows: Mapping[str, int]) -> m.Changed:
        with self._change() as version:
            self._model.grow(rows)
        return m.Changed(version=version)

    def accumulated(self) -> m.Accumulated:
        with self._turns.reading:
            return m.Accumulated(gradients=self._model.descent.accumulated)

    def clear_accumulated(self) -> m.Changed:
        with self._change() as version:
            self._model.descent.accumulated = {}
        return m.Changed(version=version)

    def set_optimizer(self, optimizer: Optimizer) -> m.Changed:
        with self._change() as version:
            self._model.set_optimizer(optimizer)
        return m.Changed(version=version)

    def read(self, call: Callable[[Model, Q], R], request: Q) -> R:
        with self._turns.reading:
            return call(self._model, request)

    def forward(self, request: m.ForwardRequest) -> m.ForwardReply:
        with self._turns.reading:
            context = self._model.call_context(request)
            values = self._model.forward(request.outputs, context)["values"]
            if not request.keep:
                return m.ForwardReply(values=values)
            self._tapes.add(tape := new_id(), self._model.kept(context))
            return m.ForwardReply(values=values, tape=tape)

    def backward(self, request: m.BackwardRequest) -> m.BackwardReply:
        with self._change() if request.accumulate else self._turns.reading as version:
            context = self._backward_context(request)
            answer = self._model.backward(
                request.of, request.wrt, request.cotangent, request.outputs, context, request.accumulate
            )
        return m.BackwardReply(values=answer["values"], gradients=answer["gradients"], version=version)

    def step(self, request: m.StepRequest) -> m.StepReply:
        if request.loss is not None and request.gradients is not None:
            raise GraphError("give either a loss or gradients, not both")
        with self._change() as version:
            context = self._model.call_context(request, changes=True, training=True)
            if request.loss is None:
                answer = self._model.apply(request.gradients, request.outputs, context)
            else:
                answer = self._model.descend(request.loss, request.outputs, context)
            norm = float(answer["gradient_norm"][""])
            return m.StepReply(
                values=answer["values"], gradient_norm=norm, steps=self._model.descent.steps, version=version
            )

    def start(self, request: m.JobRequest) -> Job:
        with self._change() as version:
            job = Job(request.kind, _solver(self._model, request), self._job_turn, version)
            job.start()
            self._job = job
            self.jobs.add(job.info.id, job)
        return job

    def close(self) -> None:
        with self._turns.changing:  # behind any start that is under way
            self._closed, job = True, self._running_job()
        if job:
            job.cancel()

    def _backward_context(self, request: m.BackwardRequest) -> Context:
        if request.tape is None:
            return self._model.call_context(request, changes=request.accumulate, training=request.accumulate)
        if request.inputs or request.batch or request.training is not None or request.seed is not None:
            raise GraphError(
                "a tape fixes the inputs, the mode and the draws, so leave out inputs, batch, training and seed"
            )
        context = self._tapes[request.tape]
        if request.accumulate and context.batch:
            raise GraphError("this tape holds a batch of points, whose gradients cannot accumulate")
        return context._replace(check_finite=request.check_finite)

    def _running_job(self) -> Job | None:
        return self._job if self._job and self._job.is_running else None

    @contextmanager
    def _change(self) -> Iterator[int]:
        """A turn to change the model, and the version that it will have if the block succeeds."""
        with self._turns.changing:
            if self._closed:
                raise NotFoundError(f"session {quote(self.id)} was deleted", code="unknown_session")
            if job := self._running_job():
                raise ConflictError(
                    f"job {quote(job.info.id)} is running; wait for it, or cancel it", code="job_running"
                )
            yield self.version + 1
            self.version += 1

    @contextmanager
    def _job_turn(self) -> Iterator[int]:
        with self._turns.changing:
            self.version += 1  # even a slice that fails may have made steps
            yield self.version


def _solver(model: Model, request: m.JobRequest) -> Solver:
    if request.kind == "train":
        return Training(model, request)
    from gradwire_engine.solvers import least_squares, minimize  # SciPy's solvers would add a third to start-up

    return (
        minimize.Minimization(model, request) if request.kind == "minimize" else least_squares.Fitting(model, request)
    )
