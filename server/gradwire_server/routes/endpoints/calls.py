"""The endpoints that compute values and derivatives, fit or sample a model, or take an optimizer step."""

from gradwire_engine.core.errors import GraphError
from gradwire_engine.fitting.schemas import FitReport, PosteriorReport
from gradwire_engine.model import queries, steps
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend, Model
from gradwire_server.files.preview import preview
from gradwire_server.protocol import messages as m
from gradwire_server.routes.table import SESSION, endpoint
from gradwire_server.sessions import reads
from gradwire_server.sessions.preconditions import Preconditions
from gradwire_server.sessions.session import Session


@endpoint("POST", "/v1/evaluate")
def evaluate(backend: Backend, body: m.EvaluateRequest) -> m.EvaluateReply:
    """Compute values or any derivative on a graph that comes with the call. Nothing is kept."""
    return reads.evaluate(body, backend)


@endpoint("POST", "/v1/fit")
def fit(backend: Backend, body: m.FitRequest) -> FitReport:
    """Fit a model that is written as text to a table, and report its statistics. Nothing is kept."""
    from gradwire_server import fits  # It loads SciPy, which would slow the server's start.

    return fits.fit(body, backend)


@endpoint("POST", "/v1/sample")
def sample(backend: Backend, body: m.SampleRequest) -> PosteriorReport:
    """Draw from the posterior of a model that is written as text, given a table. Nothing is kept."""
    from gradwire_server import fits

    return fits.sample(body, backend)


@endpoint("POST", "/v1/preview")
def preview_table(body: m.TableRequest) -> m.TablePreview:
    """List the columns of a CSV file or a workbook, with the names that a model gives them. Nothing is kept."""
    return preview(body)


@endpoint("POST", f"{SESSION}/forward", try_nonblocking=True)
def forward(session: Session, body: m.ForwardRequest) -> m.ForwardReply:
    """Compute nodes' values."""

    def compute(model: Model) -> m.ForwardReply:
        feed = model.feed(body)
        values, seconds = queries.forward(model, body.outputs, feed), reads.profile_of(model, body, feed)
        tape = session.tapes.add(feed._replace(resident=model.read(list(model.tensors)))) if body.keep else None
        return m.ForwardReply(values=values, tape=tape, profile=seconds)

    return session.read(compute)


@endpoint("POST", f"{SESSION}/backward", try_nonblocking=True)
def backward(session: Session, preconditions: Preconditions, body: m.BackwardRequest) -> m.BackwardReply:
    """Compute a node's value and its gradients."""

    def compute(model: Model, version: int | None = None) -> m.BackwardReply:
        if body.tape is None:
            feed = model.feed(body, is_change=body.accumulate, training=body.accumulate)
        else:
            feed = _feed_from_tape(session, body.tape, body)
        # The profile comes first, since nothing may fail once gradients have accumulated.
        seconds = reads.profile_of(model, body, feed)
        result = queries.backward(
            model, body.of, body.wrt, feed, cotangent=body.cotangent, outputs=body.outputs, accumulate=body.accumulate
        )
        return m.BackwardReply(values=result.values, gradients=result.gradients, version=version, profile=seconds)

    return session.change(preconditions, compute) if body.accumulate else session.read(compute)


def _feed_from_tape(session: Session, tape: str, request: m.BackwardRequest) -> Feed:
    if request.inputs or request.batch or request.training is not None or request.seed is not None:
        raise GraphError(
            "a tape fixes the inputs, the mode and the draws, so leave out inputs, batch, training and seed"
        )
    feed = session.tapes[tape]
    if request.accumulate and feed.batch:
        raise GraphError("this tape holds a batch of points, whose gradients cannot accumulate")
    return feed._replace(check_finite=request.check_finite)


@endpoint("POST", f"{SESSION}/step", try_nonblocking=True)
def step(session: Session, preconditions: Preconditions, body: m.StepRequest) -> m.StepReply:
    """Take one step of the optimizer. If the loss or a gradient is not finite, nothing changes."""

    def apply(model: Model, version: int) -> m.StepReply:
        if body.loss is not None and body.gradients is not None:
            raise GraphError("give either a loss or gradients, not both")
        feed = model.feed(body, is_change=True, training=True)
        seconds = reads.profile_of(model, body, feed)
        if body.loss is None:
            result = steps.apply_gradients(model, body.gradients, feed, outputs=body.outputs, optimizer=body.optimizer)
        else:
            result = steps.step(model, body.loss, feed, outputs=body.outputs, optimizer=body.optimizer)
        return m.StepReply(
            values=result.values,
            gradient_norm=result.gradient_norm,
            steps=model.optimizer_state.steps,
            version=version,
            profile=seconds,
        )

    return session.change(preconditions, apply)


@endpoint("POST", f"{SESSION}/jvp", try_nonblocking=True)
def jvp(session: Session, body: m.DirectionalRequest) -> m.JvpReply:
    """Compute a node's derivative along a direction: a Jacobian-vector product."""
    return session.read(lambda model: reads.answer(reads.jvp, model, body))


@endpoint("POST", f"{SESSION}/hvp", try_nonblocking=True)
def hvp(session: Session, body: m.DirectionalRequest) -> m.HvpReply:
    """Compute a Hessian-vector product."""
    return session.read(lambda model: reads.answer(reads.hvp, model, body))


@endpoint("POST", f"{SESSION}/jacobian", try_nonblocking=True)
def jacobian(session: Session, body: m.MatrixRequest) -> m.JacobianReply:
    """Compute a node's Jacobians."""
    return session.read(lambda model: reads.answer(reads.jacobian, model, body))


@endpoint("POST", f"{SESSION}/hessian", try_nonblocking=True)
def hessian(session: Session, body: m.MatrixRequest) -> m.HessianReply:
    """Compute a scalar node's gradients and Hessian."""
    return session.read(lambda model: reads.answer(reads.hessian, model, body))


@endpoint("POST", f"{SESSION}/check")
def check(session: Session, body: m.CheckRequest) -> m.CheckReply:
    """Compare gradients with finite differences."""
    return session.read(lambda model: reads.answer(reads.check, model, body))
