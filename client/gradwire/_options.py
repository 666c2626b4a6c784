"""The types of the calls' arguments. Each `TypedDict` lists keyword arguments that several calls accept."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from gradwire_engine.core.dtypes import FloatType
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.fitting.schemas import Intervals
from gradwire_engine.solvers.least_squares import Penalty
from gradwire_engine.solvers.minimize import Method
from gradwire_engine.solvers.sample import Mass
from gradwire_engine.solvers.train import EarlyStopping, Validation
from gradwire_server.protocol.serialization import JsonNode, Ref

Refs: TypeAlias = Ref | Sequence[Ref]
"""One node or several, each given as a tensor or by its name."""
# A mapping's key type is invariant, so `Mapping[Ref, ...]` would reject a plain dict of tensors, or one of names.
Values: TypeAlias = Mapping[Any, ArrayLike]
"""Arrays, keyed by tensor or by name."""
# Type checkers infer `list[object]` for a list of JSON nodes that have different fields.
Nodes: TypeAlias = Tensor | JsonNode | Sequence[object]
"""A tensor, a JSON node, or a list of either."""
_Ranges: TypeAlias = Mapping[Any, tuple[ArrayLike | None, ArrayLike | None]]


class NewSessionOptions(TypedDict, total=False):
    id: str | None
    """The new session's id. Default: a random one."""
    durable: bool
    """If false, the server keeps the session only in memory."""
    ttl: float | None
    """The server deletes the session after this many seconds without use."""


class LoadOptions(NewSessionOptions, total=False):
    trainable: Sequence[str] | None
    """For an ONNX model, the parameters to train, where `*` stands for any text. The others are frozen."""


class CallOptions(TypedDict, total=False):
    inputs: Values
    """Values for this call alone. They may stand in for parameters and computed nodes too."""
    training: bool
    """Turns on dropout and batch statistics. Default: true only for steps, training and accumulation."""
    seed: int
    """Fixes the random draws."""
    check_finite: bool
    """Raise an error that names the node at which a NaN or an infinity first appears."""


class ReadOptions(CallOptions, total=False):
    batch: Sequence[Ref]
    """These inputs or tangents have one more leading axis, and so does every result."""
    nodes: Nodes
    """JSON nodes that the call's names refer to. A session adds them to its graph."""
    dtype: FloatType
    """The graph's float type, in a call without a session."""


class TrainOptions(CallOptions, total=False):
    steps: int
    """How many steps to take. Give either this or `epochs`."""
    epochs: int
    """How many passes to make over the rows."""
    batch_size: int
    """The rows in each step. Default: all rows."""
    over: str
    """The named size along which inputs are cut into batches. Default: "batch"."""
    shuffle: bool
    """Whether the rows are visited in a random order. Default: true."""
    metrics: Sequence[Ref]
    """Scalar nodes to record beside the loss."""
    validation: Validation | float
    """The rows to hold out, or their fraction."""
    early_stopping: EarlyStopping
    """Ends the run when the validation score stops improving."""
    workers: int
    """Default: all of the server's threads if synchronous, and otherwise one."""
    parallel: Literal["synchronous", "hogwild"]
    """Synchronous workers share each step's work. Hogwild workers step the same parameters, without locks."""


class SearchOptions(TypedDict, total=False):
    bounds: _Ranges
    """A lower and an upper bound by parameter. None means no bound, and equal bounds fix an element."""
    starts: Values
    """Several points to search from, along one more leading axis. The best result is kept."""
    max_iterations: int
    """Default: 20,000."""
    tolerance: float
    """The fraction of the loss that a further step may still gain. Default: 4e-11, or 2e-5 in float32."""


class MinimizeOptions(CallOptions, SearchOptions, total=False):
    wrt: Sequence[Ref]
    """The parameters to solve for. Default: the trainable ones that the loss uses."""
    method: Method
    """Ipopt or a method of `scipy.optimize.minimize`. Default: Ipopt with constraints, and else L-BFGS-B."""
    constraints: _Ranges
    """A low and a high end for each of some nodes, as in `bounds`. Equal ends make an equation."""
    likelihood: bool
    """The loss is a negative log-likelihood, so that the result has standard errors."""
    covariance: bool
    """With `likelihood`, whether the result has the covariance matrix too. Default: true."""


class FitOptions(SearchOptions, total=False):
    penalty: Penalty
    """The plain square, "linear", or a robust loss for data with outliers."""
    penalty_scale: float
    """The residual at which a robust loss sets in."""
    absolute_sigma: bool
    """True if the residuals are divided by known uncertainties. Errors are then not rescaled by the scatter."""


class ModelOptions(TypedDict, total=False):
    time: str | None
    """The column that differential equations run along. Default: `time` or `t`."""
    missing: Literal["drop", "refuse"]
    """What to do with a row that has no value in a column that the model uses. Default: "drop", with a warning."""
    na: Sequence[str]
    """Further cells that stand for a missing value, such as "n.d." or "-999"."""
    sheet: str | int | None
    """A workbook's sheet, by its name or its position from 1. Default: the one that has the columns."""
    header: bool | None
    """Whether the file has a row of headers. Default: whatever it shows."""
    plot: bool | str
    """Whether the result has the points and the curves with which to draw the model, or the column to draw along."""


class ModelFitOptions(FitOptions, ModelOptions, total=False):
    intervals: Intervals
    """Either "wald", the default, or "profile" for intervals by profile likelihood."""


class LeastSquaresOptions(CallOptions, FitOptions, total=False):
    wrt: Sequence[Ref]
    """The parameters to solve for. Default: the trainable ones that the residuals use."""
    covariance: bool
    """Whether the result has the covariance matrix, which is large for thousands of parameters. Default: true."""


class SamplerOptions(TypedDict, total=False):
    bounds: _Ranges
    """Each parameter's support. The server transforms the parameter, and adds the Jacobian."""
    chains: int
    """Default: 4."""
    warmup: int
    """The iterations of each chain that tune the sampler, and are not kept. Default: 1,000."""
    draws: int
    """The iterations of each chain that are kept. Default: 1,000."""
    target_accept: float
    """A higher value gives shorter steps, which diverge less often. Default: 0.8."""
    mass: Mass
    """Either "diagonal", the default, or "dense", which also learns the correlations between parameters."""
    max_depth: int
    """An iteration takes at most 2 to this power of steps. Default: 10."""


class SampleOptions(CallOptions, SamplerOptions, total=False):
    wrt: Sequence[Ref]
    """The parameters to sample. Default: the trainable ones that the density uses."""
    outputs: Sequence[Ref]
    """Further nodes to compute at each draw."""


class ModelSampleOptions(SamplerOptions, ModelOptions, total=False):
    seed: int | None
    """The same seed gives the same draws. Default: a random one."""
    absolute_sigma: bool
    """If false, `sigma` gives only relative weights."""
