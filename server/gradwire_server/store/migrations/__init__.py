"""Brings a database to this release's format. Each format is one Alembic revision in `versions`."""

from pathlib import Path

from sqlalchemy import Connection, inspect

from gradwire_server.protocol.problems import StorageError
from gradwire_server.store.schema import FORMAT, format_version, metadata


def prepare(connection: Connection) -> None:
    if not inspect(connection).get_table_names():  # the same as every migration in turn, without loading Alembic
        metadata.create_all(connection)
        connection.execute(format_version.insert().values(version_num=FORMAT))
    elif (found := str(connection.scalar(format_version.select()))) != FORMAT:
        if not (found.isdecimal() and int(found) < int(FORMAT)):
            raise StorageError(f"the store has format {found}, and this release reads up to {FORMAT}; use a later one")
        migrate(connection)


def migrate(connection: Connection) -> None:
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(settings, FORMAT)
