"""The database's tables. A change to them, or to what a piece holds, needs a new FORMAT and a migration."""

from typing import NamedTuple, TypeAlias

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, String, Table

from gradwire_engine.core.dtypes import FloatType

FORMAT = "2"
MANIFEST = "gradwire/seal"
"""The name of the piece in which each session keeps, as JSON, the number of its other pieces and its record."""

metadata = MetaData()

format_version = Table("alembic_version", metadata, Column("version_num", String(32), primary_key=True))

sessions = Table(
    "sessions",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("id", String, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("steps", BigInteger, nullable=False),
    Column("dtype", String, nullable=False),
    Column("ttl", Double),
    Column("job", String),
    Column("models", String),
    Column("owner", String),
    Column("created", Double),
)

# One row for each process that writes to PostgreSQL. `postgres.py` explains the epoch.
owners = Table(
    "owners",
    metadata,
    Column("name", String, primary_key=True),
    Column("epoch", BigInteger, nullable=False),
)

# The sessions' arrays. `arrays.py` explains what a piece holds.
pieces = Table(
    "pieces",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("session", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("label", LargeBinary, nullable=False),
    Column("checksum", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

# Which of the sessions' arrays start as which shared array. That one's pieces go when its last row here does.
shares = Table(
    "shares",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("session", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("shared", String, nullable=False),
    Index("shares_by_array", "tenant", "shared"),
)

PieceRow: TypeAlias = tuple[str, str, str, int, bytes, int, bytes | memoryview]
"""A row of `pieces`, in the order of its columns. It is a plain tuple because every step makes several."""


class SessionRecord(NamedTuple):
    """A row of `sessions`: what is known of a session without loading it."""

    tenant: str
    id: str
    version: int
    steps: int
    dtype: FloatType
    ttl: float | None
    job: str | None = None
    """The id of the job that is running."""
    models: str | None = None
    """The models that the session has published, as JSON."""
    owner: str | None = None
    """On a cluster, the only host that may change the session."""
    created: float | None = None
    """When the session was opened, in seconds since 1970. Format 1 did not record it."""
