"""Runs record their data set's name, and an upload can keep its file with its read options."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("datasets", sa.Column("read_options", sa.JSON))
    op.add_column("runs", sa.Column("dataset_name", sa.String, nullable=False, server_default=""))
    runs = sa.table("runs", sa.column("spec", sa.JSON), sa.column("dataset_name"))
    datasets = sa.table("datasets", sa.column("id"), sa.column("name"))
    dataset_id = runs.c.spec["dataset"].as_string()
    dataset_name = sa.select(datasets.c.name).where(datasets.c.id == dataset_id).scalar_subquery()
    # The name of a deleted data set is lost, so its id is used.
    op.execute(runs.update().values(dataset_name=sa.func.coalesce(dataset_name, dataset_id)))
