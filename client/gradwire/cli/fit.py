"""`gradwire fit`, which fits a model to the columns of a file."""

import dataclasses
import sys
from pathlib import Path
from typing import Any, get_args

import click

from gradwire._client import connect
from gradwire._dependencies import GIVE_URL, optional_imports
from gradwire._fit_requests import build_fit_request
from gradwire._fits import ModelFit
from gradwire.cli.model_options import check_suffix, model_options, read_model_options
from gradwire.cli.options import (
    PATH,
    json_option,
    optional_url_option,
)
from gradwire.cli.output import ExitStatus, print_result, report_errors
from gradwire_engine.fitting.schemas import Intervals
from gradwire_engine.solvers.least_squares import Penalty
from gradwire_server.protocol.codecs import MSGPACK, decode, encode_msgpack
from gradwire_server.protocol.messages import FitRequest

_NOT_IN_JSON = ("names", "_band", "plot", "start_losses")


@click.command()
@model_options
@click.option(
    "--penalty",
    type=click.Choice(get_args(Penalty)),
    default="linear",
    show_default=True,
    help="A robust loss, for data with outliers.",
)
@click.option("--penalty-scale", default=1.0, show_default=True, help="The residual at which the robust loss sets in.")
@click.option(
    "--intervals",
    type=click.Choice(get_args(Intervals)),
    default="wald",
    show_default=True,
    help="The kind of confidence interval.",
)
@click.option("--plot", type=PATH, help="Draw the fit, its band and its residuals in this .png, .svg or .pdf file.")
@optional_url_option
@json_option
@report_errors
def fit(plot: Path | None, url: str | None, as_json: bool, **given: Any) -> None:
    """Fit a model to a CSV file or a workbook, and print the report.

    DATA is the file. FORMULA is a model such as 'y ~ a * exp(-b * x)', or a file that holds one. A header with spaces
    goes in `backticks`. Without --url, the fit is computed in this process.
    """
    check_suffix("--plot", plot, ".png", ".svg", ".pdf")
    if plot:
        with optional_imports("--plot", package="matplotlib"):
            from gradwire.cli.plot import plot_fit
    options = read_model_options(**given)
    result = _compute(url, **options, plot=bool(plot))
    if plot and result.plot:
        plot_fit(result.plot, options["formula"], result.level, plot)
    print_result(_to_json(result), str(result), as_json)
    if not result.converged:
        sys.exit(ExitStatus.NOT_CONVERGED)


def _compute(url: str | None, formula: str, data: Path, predict: Any, **options: Any) -> ModelFit:
    """Without a URL, do without a private server, whose start would take longer than most fits."""
    if url:
        with connect(url) as client:
            return client.fit(formula, data, predict=predict, **options)
    body = encode_msgpack(build_fit_request(formula, data, predict, options))
    request = FitRequest.read(decode(body, MSGPACK))  # The route expects arrays in the form that they have on the wire.
    with optional_imports("computing without a URL", otherwise=GIVE_URL):
        from gradwire_server.tuning import fast_imports

        with fast_imports():
            from gradwire_server.fits import fit_without_server

    return ModelFit.of_report(fit_without_server(request))


def _to_json(result: ModelFit) -> dict[str, object]:
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    fields["covariance"] = {"names": result.names, "matrix": result.covariance}
    fields["derived"] = {name: vars(band) for name, band in result.derived.items()}
    fields["prediction"] = vars(result.prediction) if hasattr(result, "prediction") else None
    return {name: value for name, value in fields.items() if name not in _NOT_IN_JSON and value is not None}
