"""The base class and helpers of all tables.

Times are Unix seconds, which are portable across databases.
"""

import secrets
from typing import Any, ClassVar

from sqlalchemy import JSON, Double, ForeignKey, MetaData
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

Json = dict[str, Any]


def generate_id() -> str:
    return secrets.token_hex(8)


def make_run_id_column(*, primary: bool) -> Mapped[str]:
    foreign_key = ForeignKey("runs.id", ondelete="CASCADE")
    return mapped_column(foreign_key, primary_key=primary, index=not primary, sort_order=-1)


class Record(DeclarativeBase):
    # SQLite's table rebuilds drop constraints that have no name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        Json: JSON(none_as_null=True),
        list[Json]: JSON,
        list[str]: JSON,
        float: Double,
    }
