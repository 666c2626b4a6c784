"""Format 2 lets sessions share arrays, and records when each was opened. Those of format 1 stay as they are."""

from alembic import op
from sqlalchemy import Column, Double, String

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("sessions", Column("created", Double))
    op.create_table(
        "shares",
        Column("tenant", String, primary_key=True),
        Column("session", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("shared", String, nullable=False),
    )
    op.create_index("shares_by_array", "shares", ["tenant", "shared"])
