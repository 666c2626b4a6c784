"""The table of job kinds. Request validation, OpenAPI, dispatch and the reading of results all follow from it."""

from typing import TYPE_CHECKING, Any

from gradwire_engine.solvers import least_squares, minimize, sample, train
from gradwire_engine.solvers.base import JobKind, JobSettings, Solver, SolverState

if TYPE_CHECKING:
    from gradwire_engine.model.model import Model

_KINDS: list[JobKind[Any]] = [
    train.KIND,
    minimize.KIND,
    least_squares.KIND,
    sample.KIND,
]
JOB_KINDS = {kind.name: kind for kind in _KINDS}


def create_solver(model: "Model", settings: JobSettings, state: SolverState | None = None) -> Solver:
    """Create the solver for a request. With `state`, the solver resumes a job that was saved."""
    return JOB_KINDS[settings.kind].create_solver(model, settings, state)
