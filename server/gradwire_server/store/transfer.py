"""Copies every session from one store into another, for `gradwire copy`."""

import functools
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Row, select

from gradwire_engine.core.errors import quote
from gradwire_server.protocol.problems import ConflictError
from gradwire_server.store.database import SessionStore, Transaction
from gradwire_server.store.schema import pieces, shares


def copy_store(source: SessionStore, target: SessionStore) -> int:
    """Copy everything in one transaction, with idempotency keys and running jobs. Return the number of sessions."""
    records = source.records()
    # The keys come from `pieces`, because each tenant also stores pieces that belong to no session.
    query = select(pieces.c.tenant, pieces.c.session).distinct()
    piece_keys = source.read(lambda connection: connection.execute(query).all())
    share_rows = source.read(lambda connection: connection.execute(shares.select()).all())
    existing = {(record.tenant, record.id) for record in target.records()}
    if conflicts := existing & {(record.tenant, record.id) for record in records}:
        tenant, session = min(conflicts)
        raise ConflictError(f"the database has a session {quote(session)} of the tenant {quote(tenant)} already")

    def write(transaction: Transaction) -> None:
        for tenant, session in piece_keys:
            source.read_pieces(tenant, session, functools.partial(_replace_pieces, transaction, tenant, session))
        for row in share_rows:
            transaction.put_share(*row)
        for record in records:
            transaction.put_record(record._replace(owner=None))

    target.commit(write)
    return len(records)


def _replace_pieces(transaction: Transaction, tenant: str, session: str, rows: Iterator[Row[Any]]) -> None:
    transaction.delete_pieces(tenant, session)
    for row in rows:
        transaction.put_pieces([(tenant, session, row.name, row.number, row.label, row.checksum, row.data)])
