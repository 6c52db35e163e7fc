"""A share can hide its users' test scores until an administrator releases them."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for table, column in ("shares", "hide_test_scores"), ("ledgers", "hides_test_scores"):
        op.add_column(
            table, sa.Column(column, sa.Boolean, nullable=False, server_default=sa.false())
        )
