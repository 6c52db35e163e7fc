"""A share can hand out its test rows' features, under keys that a run's secret generates."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("runs", sa.Column("row_key_secret", sa.String))
    op.add_column(
        "shares", sa.Column("test_features", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("shares", sa.Column("released_columns", sa.JSON))
