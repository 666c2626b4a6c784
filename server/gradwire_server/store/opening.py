"""The store that the settings name."""

from gradwire_server.settings import Settings
from gradwire_server.store.database import Store
from gradwire_server.store.folder import Folder
from gradwire_server.store.sqlite import SqliteStore


def open_store(settings: Settings) -> Store | None:
    if settings.database:
        from gradwire_server.store.postgres import PostgresStore  # its dialect would add to every start

        return PostgresStore(settings.database.get_secret_value())
    return SqliteStore(Folder(settings.data, sync=settings.sync)) if settings.data else None
