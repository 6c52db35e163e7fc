"""Heldout's Python client."""

from pathlib import Path
from typing import TYPE_CHECKING

from heldout.client import Client
from heldout.errors import Refused, RunFailed, ServiceError, Unreachable
from heldout.run import Evaluation, Run
from heldout.served_model import ServedModel

if TYPE_CHECKING:
    from heldout.model import Model

__all__ = [
    "Client",
    "Evaluation",
    "Refused",
    "Run",
    "RunFailed",
    "ServedModel",
    "ServiceError",
    "Unreachable",
    "load_model",
]


def load_model(path: str | Path) -> Model:
    """Load an exported model, which predicts without a service."""
    # Imported here, so that the client starts without the numerical libraries.
    from heldout.model import Model

    return Model(Path(path).read_bytes())
