"""`gradwire sample`, which draws from the posterior of a model for the columns of a file."""

import csv
import sys
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

from gradwire._client import connect
from gradwire._dependencies import optional_imports
from gradwire._posteriors import ModelPosterior
from gradwire.cli.model_options import check_suffix, model_options, read_model_options
from gradwire.cli.options import PATH, json_option, optional_url_option
from gradwire.cli.output import ExitStatus, print_result, report_errors
from gradwire_engine.solvers.sample import Mass, SamplerOptions

_DEFAULTS = SamplerOptions.model_construct()
_NOT_IN_JSON = ("draws", "statistics")


@click.command()
@model_options
@click.option("--chains", default=_DEFAULTS.chains, show_default=True, help="The number of chains.")
@click.option(
    "--warmup", default=_DEFAULTS.warmup, show_default=True, help="Each chain's iterations that only tune the sampler."
)
@click.option("--draws", default=_DEFAULTS.draws, show_default=True, help="Each chain's iterations that are kept.")
@click.option(
    "--target-accept", default=_DEFAULTS.target_accept, show_default=True, help="Raise it if iterations diverge."
)
@click.option(
    "--mass", type=click.Choice(get_args(Mass)), default=_DEFAULTS.mass, show_default=True, help="The mass matrix."
)
@click.option(
    "--max-depth", default=_DEFAULTS.max_depth, show_default=True, help="The greatest depth of an iteration's tree."
)
@click.option("--seed", type=int, help="The same seed gives the same draws.")
@click.option("--save", type=PATH, help="Write the draws to this .csv or .npz file.")
@click.option("--plot", type=PATH, help="Draw the traces and the densities in this .png, .svg or .pdf file.")
@optional_url_option
@json_option
@report_errors
def sample(save: Path | None, plot: Path | None, url: str | None, as_json: bool, **given: Any) -> None:
    """Draw from a model's posterior, given a CSV file or a workbook, and print the summary.

    DATA and FORMULA are as for `gradwire fit`. The exit status is 1 if the sampler's diagnostics find a fault.
    """
    check_suffix("--save", save, ".csv", ".npz")
    check_suffix("--plot", plot, ".png", ".svg", ".pdf")
    if plot:
        with optional_imports("--plot", package="matplotlib"):
            from gradwire.cli.plot import plot_posterior
    options = read_model_options(**given)
    with connect(url) as client:
        result = client.sample(**options)
    print_result(_to_json(result), str(result), as_json)
    if save:
        _save(result, save)
    if plot:
        plot_posterior(result, plot)
    if not result.converged:
        sys.exit(ExitStatus.NOT_CONVERGED)


def _save(result: ModelPosterior, path: Path) -> None:
    """A CSV file has a row for each draw. Its first columns are named as CmdStan and R's `posterior` name them."""
    if path.suffix.lower() == ".npz":
        with path.open("wb") as archive:
            np.savez(archive, **result.draws, **{f"{name}__": x for name, x in result.statistics.items()})  # type: ignore[arg-type]
        return
    chain, iteration = np.indices(result.statistics["lp"].shape) + 1
    columns: dict[str, Any] = {".chain": chain, ".iteration": iteration, **dict(result.elements())}
    columns |= {"lp__": result.statistics["lp"], "divergent__": result.statistics["diverging"].astype(int)}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*(np.ravel(x).tolist() for x in columns.values()), strict=True))


def _to_json(result: ModelPosterior) -> dict[str, object]:
    fields = vars(result) | {"summary": {name: vars(x) for name, x in result.summary.items()}}
    fields["prediction"] = result.prediction and vars(result.prediction)
    return {name: value for name, value in fields.items() if name not in _NOT_IN_JSON and value is not None}
