"""The `gradwire` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from gradwire.cli import copy, fit, run, serve, sessions
from gradwire.cli.reporting import reporting

__all__ = ["main"]

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    serve.serve,
    fit.fit,
    run.run,
    sessions.sessions,
    sessions.delete,
    sessions.save,
    sessions.load,
    copy.copy,
):
    _app.command()(reporting(_command))


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(version("gradwire"))
        raise typer.Exit


@_app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Automatic differentiation as a network service."""


def main() -> None:
    _app()
