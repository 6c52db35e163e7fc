"""Adds the size of each data set's and run's files, and the digest of each upload."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("datasets", sa.Column("stored_bytes", sa.BigInteger))
    op.add_column("datasets", sa.Column("upload_digest", sa.String))
    op.add_column("runs", sa.Column("stored_bytes", sa.BigInteger))
