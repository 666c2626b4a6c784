"""The `gradwire` command.

It is written with Click rather than Typer, because Typer requires Rich and Pygments, which would add 15 MB to the
light client.
"""

import click

from gradwire.cli import fit, run, sample, server, sessions
from gradwire_engine.version import VERSION

__all__ = ["main"]

_COMMANDS = (
    server.serve,
    fit.fit,
    sample.sample,
    run.run,
    sessions.sessions,
    sessions.delete,
    sessions.save,
    sessions.load,
    server.copy,
)


class _OrderedGroup(click.Group):
    """A group whose help lists its commands in the order given, not alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_OrderedGroup, commands=_COMMANDS)
@click.version_option(VERSION, message="%(version)s", help="Show the version.")
def main() -> None:
    """Automatic differentiation as a network service."""
