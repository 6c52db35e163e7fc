"""Marks the fits that can be default finalists. In format 1, all of them can."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column(
        "fits", sa.Column("is_candidate", sa.Boolean, nullable=False, server_default=sa.true())
    )
