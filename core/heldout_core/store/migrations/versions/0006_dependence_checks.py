"""Splits record the dependence check that chose them. Those of format 1 had none."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("splits", sa.Column("dependence_check", sa.String))
