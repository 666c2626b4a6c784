"""The options and the reports of fitting and of sampling."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, FiniteFloat

from gradwire_engine.core.arrays import TensorData
from gradwire_engine.core.validation import ReplySchema, StrictSchema
from gradwire_engine.model.settings import Seed
from gradwire_engine.solvers.base import Fraction, Real
from gradwire_engine.solvers.least_squares import FitResult, Penalty, Prediction
from gradwire_engine.solvers.sample import SampleResult, SamplerOptions
from gradwire_engine.solvers.search.schemas import Bounds, Covariance, MaxIterations, Tolerance

Intervals: TypeAlias = Literal["wald", "profile"]
Method: TypeAlias = Literal["least squares", "maximum likelihood", "maximum a posteriori"]
_Names: TypeAlias = Annotated[Sequence[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]


class ModelSettings(StrictSchema):
    """What fitting and sampling share."""

    formula: str
    """The model: one statement such as `y ~ a * exp(-b * x)`, or several on lines or between semicolons."""
    start: dict[str, TensorData] = Field(default_factory=dict)
    """Starting values. The server searches for those that are left out."""
    fixed: _Names | dict[str, TensorData] = ()
    """The parameters that keep their starting values, or a value for each such parameter."""
    bounds: Bounds = Field(default_factory=dict)
    sigma: Annotated[TensorData | str, Field(union_mode="left_to_right")] = None
    """The response's standard deviation: a column's name, a formula, a number, or a value for each row."""
    absolute_sigma: bool | None = None
    """If false, `sigma` gives only relative weights, and the errors are rescaled by the scatter."""
    time: str | None = None
    """The column that differential equations run along. Default: `time` or `t`."""
    level: Fraction = 0.95
    """The level of intervals and bands."""
    plot: bool | str = False
    """Whether the report has the points and the curves with which to draw the model, or the column to draw along."""


class PosteriorOptions(SamplerOptions):
    seed: Seed | None = None
    """Default: a random one, which the report gives."""
    return_draws: bool = False
    """Whether the report has the draws themselves."""


class FitSettings(ModelSettings):
    intervals: Intervals = "wald"
    penalty: Penalty = "linear"
    penalty_scale: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    starts: dict[str, TensorData] = Field(default_factory=dict)
    """Several points to search from, along one more leading axis."""
    max_iterations: MaxIterations = 20_000
    tolerance: Tolerance | None = None


class Derived(ReplySchema):
    """A definition that uses no column. Its error and its interval come from the delta method."""

    value: TensorData
    standard_error: TensorData
    lower: TensorData
    upper: TensorData


class FitPrediction(Prediction):
    new_lower: TensorData = None
    """The band for new observations. It is left out if their scatter is unknown."""
    new_upper: TensorData = None


class Rival(ReplySchema):
    """Another local minimum that the data cannot rule out."""

    parameters: dict[str, TensorData]
    deviance: Real
    """Twice the log-likelihood by which it is worse than the best fit."""


class PlotSeries(ReplySchema):
    """The rows of one group, and their fitted curve with its confidence band."""

    label: str
    response: str
    rows: TensorData
    """Their positions among the rows that were used."""
    x: TensorData
    observed: TensorData
    fitted: TensorData
    sigma: TensorData = None
    curve_x: TensorData
    curve: TensorData
    lower: TensorData
    upper: TensorData


class Plot(ReplySchema):
    x_title: str
    y_title: str
    is_logarithmic: bool
    """Whether the values of x suit a logarithmic axis. They may include 0."""
    series: list[PlotSeries]


class ModelReport(ReplySchema):
    """What the reports of fitting and of sampling share."""

    level: float
    groups: dict[str, list[str] | list[list[str]]]
    """For each parameter by groups, its labels. With two groups, there is a list of labels for each axis."""
    rows: int
    dropped: int = 0
    """How many rows were left out for a missing value."""
    dropped_rows: TensorData = ()
    """Their positions among the data's rows, from 0."""
    columns: dict[str, str]
    """The header of the column that each name was read from."""
    plot: Plot | None = None
    warnings: list[str]
    deprecations: list[str] | None = None
    """A warning for each deprecated spelling of an op in the model."""


class FitReport(ModelReport, FitResult):
    """The result of a fit. An element of a parameter by groups is named by its labels, as `k[drug]`."""

    covariance: Covariance
    method: Method
    intervals: dict[str, TensorData]
    """The low and the high end of each parameter's confidence interval."""
    p_values: dict[str, TensorData]
    """Two-sided, for the hypothesis that the parameter is 0."""
    correlations: TensorData
    """A matrix in the order of the covariance's names."""
    derived: dict[str, Derived]
    log_likelihood: Real | None = None
    """This leaves out any priors. Like `aic` and `bic`, it is absent unless the fit converged, and under a robust
    penalty."""
    aic: Real | None = None
    bic: Real | None = None
    residual_sd: Real | None = None
    reduced_chi_squared: Real | None = None
    """Present if `sigma` is known."""
    r_squared: Real
    fitted: TensorData
    """A value for each row that was used. With several responses, there is one such vector for each."""
    residuals: TensorData
    """The observed values less the fitted ones."""
    rivals: list[Rival]
    prediction: FitPrediction | None = None


class PosteriorReport(ModelReport, SampleResult):
    """The result of sampling. The summary has the parameters, and each definition that uses no column."""

    seed: int
    intervals: dict[str, TensorData]
    """The low and the high end of each central credible interval."""
    flat_priors: list[str]
    """The parameters that have no prior, and so a flat one."""
    prediction: FitPrediction | None = None
    """The curve's posterior mean, with its standard deviation as the standard error."""
    draws: dict[str, TensorData] | None = None
    statistics: dict[str, TensorData] | None = None
    """The sampler's own record of each draw. Like `draws`, it comes only on request."""


def labels_by_axis(labels: Sequence[Any]) -> Sequence[Sequence[str]]:
    """Return an entry of a report's `groups` as a list of labels for each axis."""
    return [labels] if labels and isinstance(labels[0], str) else labels
