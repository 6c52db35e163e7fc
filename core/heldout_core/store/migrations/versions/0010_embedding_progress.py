"""Runs record which shards of their images are embedded. Earlier runs had no embeddings."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("runs", sa.Column("embedding_progress", sa.JSON))
