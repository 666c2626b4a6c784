"""The arguments with which `gradwire fit` and `gradwire sample` name a file and a model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from gradwire._fit_requests import read_model
from gradwire.cli.options import PATH, parse_assignments, parse_value, split_assignments, table_options
from gradwire_engine.core.errors import GraphError, quote

_OPTIONS = (
    click.argument("data", type=PATH),
    click.argument("formula"),
    click.option("--start", metavar="NAME=VALUE", multiple=True, help="A parameter's starting value. None is needed."),
    click.option("--fix", metavar="NAME=VALUE", multiple=True, help="A parameter whose value is known."),
    click.option(
        "--bounds", metavar="NAME=LOW:HIGH", multiple=True, help="A parameter's bounds. Either may be left out."
    ),
    click.option("--sigma", metavar="FORMULA", help="The response's standard deviation: a column, or a formula."),
    click.option("--time", metavar="COLUMN", show_default="time or t", help="What differential equations run along."),
    click.option("--level", default=0.95, show_default=True, help="The level of intervals and bands."),
    click.option(
        "--predict", metavar="COLUMN=VALUES", multiple=True, help="New rows to predict, such as x=[1,2] or arm=drug."
    ),
    click.option(
        "--missing",
        type=click.Choice(["drop", "refuse"]),
        default="drop",
        show_default=True,
        help="What to do with a row that lacks a value.",
    ),
    click.option("--na", metavar="TEXT", multiple=True, help="A further cell that stands for a missing value."),
    table_options,
)


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def read_model_options(
    formula: str,
    start: Sequence[str],
    fix: Sequence[str],
    bounds: Sequence[str],
    predict: Sequence[str],
    **options: Any,
) -> dict[str, Any]:
    """Turn a command's arguments into those of the client's call."""
    free, fixed = parse_assignments("--start", start), parse_assignments("--fix", fix)
    if both := free.keys() & fixed.keys():
        raise GraphError(f"{quote(min(both))} has both --start and --fix")
    if not 0 < options["level"] < 1:
        raise GraphError(f"--level takes a fraction such as 0.95, got {options['level']:g}")
    # Every model has a ~, so text without one is a file's name, or else a mistake that the parser explains.
    if "~" not in formula and ("=" not in formula and len(formula) < 256):
        formula = read_model(Path(formula))
    options |= {"bounds": _parse_bounds(bounds), "predict": _parse_rows(predict) or None}
    return options | {"formula": formula, "start": free | fixed, "fixed": list(fixed)}


def check_suffix(option: str, path: Path | None, *suffixes: str) -> None:
    if path and path.suffix.lower() not in suffixes:
        raise GraphError(f"{option} takes a {', '.join(suffixes[:-1])} or {suffixes[-1]} file, got {quote(path.name)}")
    if path and not path.parent.is_dir():
        raise GraphError(f"{option}: there is no folder {quote(str(path.parent))}")


def _parse_bounds(assignments: Sequence[str]) -> dict[str, list[Any]]:
    """Parse each NAME=LOW:HIGH. An end that is left out becomes None."""
    bounds = {}
    for name, text in split_assignments("--bounds", assignments).items():
        ends = text.split(":")
        if len(ends) != 2:
            raise GraphError(f"--bounds takes NAME=LOW:HIGH, such as {name}=0:")
        bounds[name] = [parse_value("--bounds", end) if end.strip() else None for end in ends]
    return bounds


def _parse_rows(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse each COLUMN=VALUES. A single value stays text, as it would be in a file, and serves for every row."""
    texts = split_assignments("--predict", assignments)
    return {name: parse_value(f"--predict {name}", x) if x.startswith("[") else x for name, x in texts.items()}
