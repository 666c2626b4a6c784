"""The schema of every request's body and of every reply.

The classes' names are the OpenAPI document's schema names, and the fields' docstrings are its descriptions.
"""

import functools
import operator
import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    RootModel,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)

from gradwire_engine.core.arrays import TensorData
from gradwire_engine.core.dtypes import DType, FloatType
from gradwire_engine.core.leaves import FixedSize
from gradwire_engine.core.validation import ReplySchema, StrictSchema
from gradwire_engine.fitting.schemas import FitSettings, ModelSettings, PosteriorOptions
from gradwire_engine.model.settings import CallSettings, Seed
from gradwire_engine.nn.optimizers import AnyOptimizer
from gradwire_engine.solvers.base import JobResult, JobSettings, LossPoint, Progress, Real
from gradwire_engine.solvers.kinds import JOB_KINDS
from gradwire_server.protocol.problems import Problem

T = TypeVar("T")

# The engine validates nodes and tensors itself, so that its errors can name the node.
NodeData: TypeAlias = Annotated[Any, WithJsonSchema({"x-schema": "Node"})]
Tensors: TypeAlias = dict[str, TensorData]
Gradients: TypeAlias = dict[str, Annotated[Any, WithJsonSchema({"x-schema": "Gradient"})]]
Matrix: TypeAlias = Annotated[Any, WithJsonSchema({"x-schema": "Matrix"})]
SESSION_ID = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"
SessionId: TypeAlias = Annotated[str, Field(pattern=SESSION_ID)]
JobStatus: TypeAlias = Literal["running", "done", "failed", "cancelled"]
LATEST_JOB = "latest"
"""In a path, this stands for the id of the session's latest job."""


def new_id() -> str:
    """Return an id for a session, a job or a tape."""
    return secrets.token_hex(8)


# Sessions


class GraphDocument(StrictSchema):
    nodes: list[NodeData] = Field(default_factory=list)
    """The nodes, in any order."""
    dtype: FloatType = "float64"
    """The type of every leaf that does not state its own."""


class SeededGraph(GraphDocument):
    seed: Seed = 0
    """Determines the parameters' initial values and the random draws of training."""


def _reject_boolean(seconds: object) -> object:
    if isinstance(seconds, bool):  # pydantic would read true as 1.
        raise ValueError(f"expected a number of seconds, got {str(seconds).lower()}")
    return seconds


class SessionOptions(StrictSchema):
    id: SessionId | None = None
    durable: bool = True
    """If false, the session lives in memory alone, and ends with the server."""
    ttl: Annotated[float, Field(gt=0, le=1e10), BeforeValidator(_reject_boolean)] | None = None
    """Delete the session when it has not been used for this many seconds. Default: the server's, or never."""


class NewSession(SessionOptions, SeededGraph):
    pass


class NewNodes(StrictSchema):
    nodes: list[NodeData]


class NodeInfo(ReplySchema):
    op: str
    shape: list[int | str | None]
    """A string is a named size, which each call binds. Null is any other size that depends on the call."""
    symbolic_shape: list[int | str | None] | None = None
    """`shape` with text, such as "n + 1", for each null that follows from named sizes. Left out if there is none."""
    dtype: DType
    column: str | list[str] | None = None
    categories: list[str | int] | None = None


class SessionSummary(ReplySchema):
    id: str
    version: int
    """A number that rises with every change to the session."""
    steps: int
    dtype: FloatType
    durable: bool
    created: float | None = None
    """When it was opened, in seconds since 1970. This tells it from an earlier session of the same id."""
    ttl: float | None = None
    job: str | None = None
    """The id of the running job, if there is one."""
    models: list[str] | None = None
    """The names of the UM-Bridge models that the session has published, if any."""


class SessionInfo(SessionSummary):
    seed: int
    nodes: dict[str, NodeInfo]
    functions: list[str] | None = None
    """The names of the graph's own functions, if it has any."""
    optimizer: AnyOptimizer | None = None
    optimizers: dict[str, AnyOptimizer] | None = None
    """The further optimizers, if there are any."""
    warnings: list[str] | None = None
    """Warnings about the graph, such as for a deprecated spelling, or about values that a change has dropped."""


class SessionPage(ReplySchema):
    sessions: list[SessionSummary]
    total: int | None = None
    """With `search`, how many sessions all pages have."""
    offset: int | None = None
    """How many of them come before this page."""
    next: str | None = None
    """Present if there are more sessions. Pass it as `after` to get the next page."""
    previous: str | None = None
    """With `search`, present if there are earlier sessions. Pass it as `after` to get the page before."""


class Assignment(StrictSchema):
    tensors: Tensors


class ComputedAssignment(CallSettings):
    sources: dict[str, str] = Field(alias="from", min_length=1)
    """For each input or parameter, the node whose value it takes."""


class Source(StrictSchema):
    session: SessionId = Field(alias="from")
    """The id of the session to become a copy of."""


class Growth(StrictSchema):
    rows: dict[str, FixedSize]
    """Each table's new number of rows."""


class Resident(ReplySchema):
    tensors: Tensors
    version: int


class Summary(ReplySchema):
    """Statistics of a tensor's finite elements."""

    shape: list[int]
    first: TensorData
    """The tensor's first elements, at most eight."""
    non_finite: int
    min: Real | None = None
    max: Real | None = None
    mean: Real | None = None
    std: Real | None = None
    histogram: list[int]
    """Counts in equal bins from `min` to `max`."""


class Summaries(ReplySchema):
    summaries: dict[str, Summary]


class Accumulated(ReplySchema):
    gradients: Gradients


class _OneOf(RootModel[T]):
    """A message that is one of several schemas. Like them, it is built on first use, which keeps importing quick."""

    model_config = ConfigDict(defer_build=True)


class OptimizerChoice(_OneOf[AnyOptimizer]):
    pass


class LearningRate(ReplySchema):
    lr: Real
    """The rate of the optimizer's next step, as its schedule has it."""
    groups: list[Real]
    """The same for each of its groups."""


class Changed(ReplySchema):
    version: int


class Assigned(Changed):
    warnings: list[str] | None = None
    """What was skipped or assumed in reading a file."""


class TableOptions(StrictSchema):
    """How to read a table from a file, where the file itself leaves doubt."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: the one that the numbers show."""
    sheet: str | int | None = None
    """A workbook's sheet, by its name or its position from 1. Default: the one that has the columns."""
    header: bool | None = None
    """Whether the table has a row of headers. Default: whatever the file shows."""


# Calls


class _Computation(CallSettings):
    profile: bool = False
    """Also time each node by itself."""


class ValuesRequest(_Computation):
    outputs: list[str]


class ForwardRequest(ValuesRequest):
    keep: bool = False
    """Keep this pass as a tape, which later calls to `backward` can differentiate."""


class _Derivative(_Computation):
    of: str
    outputs: list[str] = Field(default_factory=list)


class CheckRequest(_Derivative):
    wrt: Annotated[list[str], Field(min_length=1)] | None = None
    """The nodes to differentiate by, which `check` needs to be leaves. Default: the trainable parameters."""


class GradientRequest(_Derivative):
    wrt: list[str] | None = None
    """The nodes to differentiate by. Default: the trainable parameters."""
    cotangent: TensorData = None
    """The weights of the elements of `of`, needed unless it is a scalar. A number broadcasts."""


class BackwardRequest(GradientRequest):
    tape: str | None = None
    """Differentiate this kept forward pass, with its inputs, parameter values, mode and draws."""
    accumulate: bool = False
    """Add the parameters' gradients to those that the session has accumulated."""


class DirectionalRequest(_Derivative):
    tangents: Annotated[Tensors, Field(min_length=1)]
    """The direction, by node. A number broadcasts."""


class MatrixRequest(CheckRequest):
    flat: bool = False
    """Reply with one `matrix`, whose columns are the elements of `wrt` in order."""
    sparse: bool = False
    """Reply with that `matrix` in sparse form. Its pattern does not depend on the parameters' values."""


class EvaluateRequest(_Computation, GraphDocument):
    """A graph, together with the fields of the session route that `derivative` names."""

    derivative: Literal["forward", "backward", "jvp", "hvp", "jacobian", "hessian", "check"] | None = None
    """Default: `backward` if there is an `of`, else `forward`."""
    of: str | None = None
    outputs: list[str] | None = None
    wrt: list[str] | None = None
    cotangent: TensorData = None
    tangents: Tensors | None = None
    flat: bool | None = None
    sparse: bool | None = None


class StepRequest(_Computation):
    loss: str | None = None
    optimizer: str | None = None
    """The name of one of the session's further optimizers. Default: its main one."""
    gradients: Gradients | None = None
    """Step along these gradients. With neither these nor a loss, the step uses the accumulated ones and clears them."""
    outputs: list[str] = Field(default_factory=list)


class _Profiled(ReplySchema):
    profile: dict[str, float] | None = None
    """With `profile`, the seconds that each node takes by itself, the slowest first."""


class ComputedReply(_Profiled):
    warnings: list[str] | None = None
    """Warnings about a graph that came with the call, such as for a deprecated spelling."""


class ForwardReply(ComputedReply):
    values: Tensors
    tape: str | None = None


class BackwardReply(ComputedReply):
    values: Tensors
    gradients: Gradients
    version: int | None = None
    """The session's new version, if `accumulate` was set."""


class JvpReply(ComputedReply):
    values: Tensors
    tangent: TensorData


class HvpReply(ComputedReply):
    values: Tensors
    products: Tensors


class JacobianReply(ComputedReply):
    values: Tensors
    jacobians: Tensors | None = None
    """For each node in `wrt`, a tensor with the axes of `of` and then that node's axes."""
    matrix: Matrix = None


class HessianReply(ComputedReply):
    values: Tensors
    gradients: Tensors
    hessians: dict[str, Tensors] | None = None
    matrix: Matrix = None


class CheckReply(ComputedReply):
    ok: bool
    errors: dict[str, Real]
    """The worst relative error against finite differences, by leaf."""


class EvaluateReply(
    _OneOf[BackwardReply | JvpReply | HvpReply | HessianReply | JacobianReply | CheckReply | ForwardReply]
):
    pass


class StepReply(_Profiled):
    values: Tensors
    """The values from before the update."""
    gradient_norm: Real
    """The gradient's norm before clipping."""
    steps: int
    version: int


# Jobs


def _one_of(schemas: Iterable[type], discriminator: str | None = None) -> GetPydanticSchema:
    """Make pydantic treat a base class as the union of these subclasses, which a type checker cannot see."""
    union, field = functools.reduce(operator.or_, schemas), Field(discriminator=discriminator)
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(Annotated[union, field]))


JobRequest: TypeAlias = Annotated[JobSettings, _one_of((kind.settings for kind in JOB_KINDS.values()), "kind")]
_AnyJobResult: TypeAlias = Annotated[JobResult, _one_of(kind.result for kind in JOB_KINDS.values())]


class NewJob(_OneOf[JobRequest]):
    pass


class JobInfo(ReplySchema):
    id: str
    kind: str
    status: JobStatus
    progress: Progress
    version: int
    """The session's version after the job's latest step."""
    waiting: str | None = None
    """What a running job is waiting for, if it cannot go on now."""
    result: _AnyJobResult | None = None
    """The result. For a job that failed, it is what the job had reached."""
    error: Problem | None = None

    @field_validator("result", mode="before")
    @classmethod
    def _read_result(cls, result: object, info: ValidationInfo) -> JobResult | None:
        """The job's kind decides the class of its result, since the results of two kinds may have the same fields."""
        if result is None:
            return None
        kind = info.data.get("kind")
        if kind not in JOB_KINDS:
            raise ValueError(f"this release of gradwire cannot read the result of a {kind!r} job")
        return JOB_KINDS[kind].result.model_validate(result)


class JobSummary(ReplySchema):
    id: str
    kind: str
    status: JobStatus
    progress: Progress
    converged: bool | None = None
    """This and the fields that follow repeat the result's, if it has them."""
    undetermined: list[str] | None = None
    warnings: list[str] | None = None


class JobList(ReplySchema):
    jobs: list[JobSummary]
    """The jobs, the latest first."""


class JobHistory(ReplySchema):
    history: list[LossPoint]
    """The training loss, at no more than 1,000 points."""
    validation: list[LossPoint]


# UM-Bridge


class Signature(StrictSchema):
    inputs: Annotated[list[str], Field(min_length=1)]
    """Inputs or parameters, each of which travels as a flat vector."""
    outputs: Annotated[list[str], Field(min_length=1)]


class Published(ReplySchema):
    version: int
    url: str
    """The URL for a UM-Bridge client. On a server with keys, the URL is a secret, and works without a key."""


# The service


CHANNEL = "/v1/channel"


class ChannelRequest(StrictSchema):
    id: str | int | float | None = None
    """Any value, which the reply repeats."""
    method: str
    path: str
    headers: dict[str, str | int | float] | None = None
    """The headers that apply are `Idempotency-Key`, `Retry-Age` and `If-Match`."""
    body: Any = None


class Catalogue(ReplySchema):
    ops: dict[str, str]
    """Each op's form and meaning."""
    aliases: dict[str, str]


class Health(ReplySchema):
    status: Literal["ok"] = "ok"


# Fits


class TableRequest(TableOptions):
    data: Any
    """A table's text, or `{"file": bytes}`, in base64 for JSON, with a workbook or with text in any encoding."""
    charset: str | None = None
    """A file's encoding. Default: the one of its byte order mark, or UTF-8, or Windows-1252."""


class ColumnInfo(ReplySchema):
    header: str
    name: str
    """How a model names the column."""
    is_numeric: bool
    """Whether most of its first cells that have a value are numbers or times."""
    cells: list[str]
    """Its first cells, as the file has them."""


class TablePreview(ReplySchema):
    columns: list[ColumnInfo]
    rows: int
    sheet: str | None = None
    """The workbook's sheet that was read."""
    sheets: list[str] | None = None
    warnings: list[str]
    """What was skipped or assumed."""


class DataOptions(TableRequest):
    data: Any
    """`{column: values}`, where text is a label and null is missing; or a list of rows; or a table's text; or
    `{"file": bytes}`, in base64 for JSON, with a workbook or with text in any encoding."""
    predict: Any = None
    """New rows, in any form that `data` may have, at which to compute the curve and its bands."""
    missing: Literal["drop", "refuse"] = "drop"
    """What to do with a row that has no value in a column that the model uses."""
    na: Annotated[list[str], Field(max_length=100)] = Field(default_factory=list)
    """Further cells of a file or of text that stand for a missing value, such as "n.d." or "-999"."""
    row_names: Any = None
    """What messages call each row of `{column: values}`. Default: its position from 0."""


class FitRequest(DataOptions, FitSettings):
    pass


class SampleRequest(PosteriorOptions, DataOptions, ModelSettings):
    pass
