"""The `sample` job: its request and its result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from pydantic import Field

from gradwire_engine.core.arrays import TensorData
from gradwire_engine.core.validation import ReplySchema, StrictSchema
from gradwire_engine.solvers.base import Fraction, JobKind, JobResult, JobSettings, Solver, SolverState
from gradwire_engine.solvers.search.schemas import Bounds

if TYPE_CHECKING:
    from gradwire_engine.model.model import Model

Mass: TypeAlias = Literal["diagonal", "dense"]


class SamplerOptions(StrictSchema):
    chains: Annotated[int, Field(ge=1, le=1024)] = 4
    warmup: Annotated[int, Field(ge=0, le=10**6)] = 1000
    """The iterations of each chain that tune the sampler, and are not kept."""
    draws: Annotated[int, Field(ge=1, le=10**8)] = 1000
    """The iterations of each chain that are kept."""
    target_accept: Fraction = 0.8
    """A higher value gives shorter steps, which diverge less often."""
    mass: Mass = "diagonal"
    """A dense mass matrix also learns the correlations between parameters."""
    max_depth: Annotated[int, Field(ge=1, le=15)] = 10
    """An iteration takes at most 2 to this power of steps."""


class Sample(SamplerOptions, JobSettings):
    """Draws from the distribution whose log density is a scalar node, by the No-U-Turn sampler."""

    kind: Literal["sample"] = "sample"
    log_density: str
    """It may leave out a constant."""
    wrt: Sequence[str] | None = None
    """The parameters to sample. Default: the trainable ones that the density uses."""
    bounds: Bounds = Field(default_factory=dict)
    """Each parameter's support, as for `minimize`. The server transforms the parameter, and adds the Jacobian."""
    outputs: Sequence[str] = ()
    """Further nodes to compute at each draw."""


class Marginal(ReplySchema):
    """Statistics of a node's draws, each in the node's shape."""

    mean: TensorData
    sd: TensorData
    q05: TensorData
    q50: TensorData
    q95: TensorData
    ess: TensorData
    """The bulk effective sample size."""
    ess_tail: TensorData
    r_hat: TensorData
    """Rank-normalised and split. It is near 1 if the chains agree, and NaN for a constant."""


class SampleResult(JobResult):
    """The result of a `sample` job. Its draws have a route of their own."""

    summary: dict[str, Marginal]
    chains: int
    draws_per_chain: int
    converged: bool
    """Whether the sampler's diagnostics found no fault."""
    divergences: int
    saturated: int
    """How many of the kept iterations were stopped by `max_depth`."""
    warnings: list[str]
    """Each reason to distrust the draws, with what to try."""


def _create_solver(model: "Model", settings: Sample, state: SolverState | None) -> Solver:
    from gradwire_engine.solvers.sampling.sampler import Sampler

    return Sampler(model, settings, state)


KIND = JobKind(Sample, SampleResult, _create_solver)
