"""The commands of a server's operator, `gradwire serve` and `gradwire copy`. Both need the full distribution."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click
from pydantic import TypeAdapter

from gradwire._dependencies import optional_imports
from gradwire.cli.options import PATH, json_option
from gradwire.cli.output import print_result, report_errors
from gradwire_engine.core.errors import GraphError

_parse_integer = TypeAdapter(int).validate_python  # Unlike `int`, this reads "2.0", as a script may write it.


@click.command()
@click.option("--host", show_default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=_parse_integer, metavar="INTEGER", show_default="8000", help="The port to listen on.")
@click.option("--data", type=PATH, show_default="gradwire-data", help="The folder in which sessions are stored.")
@click.option("--database", metavar="URL", help="Store sessions in this PostgreSQL database instead.")
@click.option("--ray", metavar="ADDRESS", help="Run sessions on this Ray cluster.")
@click.option(
    "--threads",
    type=_parse_integer,
    metavar="INTEGER",
    show_default="the cores, up to 16",
    help="How many threads share a large call.",
)
@click.option("--sync", is_flag=True, help="Wait for the disk before each reply to a change.")
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without keys.")
@report_errors
def serve(**options: Any) -> None:
    """Run the server.

    Each option can also be set by an environment variable, such as GRADWIRE_PORT. Keys and limits are set only by
    variables.
    """
    with optional_imports("'gradwire serve'"):
        from gradwire_server.settings import Settings
        from gradwire_server.tuning import fast_imports

    # An option or a flag that was left out must not override its variable.
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    settings = Settings.read(**given)
    with optional_imports("'gradwire serve'"), fast_imports():
        from gradwire_server import serving  # imported last, so that a wrong setting need not wait for numba
    serving.serve(settings)


@click.command()
@click.argument("data", type=PATH)
@click.option(
    "--database",
    metavar="URL",
    required=True,
    envvar="GRADWIRE_DATABASE",
    show_envvar=True,
    help="The PostgreSQL database to copy into.",
)
@json_option
@report_errors
def copy(data: Path, database: str, as_json: bool) -> None:
    """Copy a data folder's sessions into PostgreSQL.

    Either all sessions in the folder DATA are copied, or none is. No server may be using the folder or the database.
    """
    with optional_imports("'gradwire copy'"):
        from gradwire_server.store import folder, postgres, sqlite, transfer

    if not (data / folder.FILE).is_file():
        raise GraphError(f"{data} is not a data folder: it has no {folder.FILE}")
    with (
        closing(sqlite.SqliteStore(data, sync=False)) as source,
        closing(postgres.PostgresStore(database)) as target,
    ):
        count = transfer.copy_store(source, target)
    print_result({"sessions": count}, f"copied {count} {'session' if count == 1 else 'sessions'}", as_json)
