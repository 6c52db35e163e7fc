"""The client's exceptions."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


class ServiceError(Exception):
    """The base class of the client's errors. The message states the cause and how to fix it."""

    status: int | None = None


class Unreachable(ServiceError):
    """The service did not respond."""


class Refused(ServiceError):
    """The service returned an error. `code` is its stable name, such as `sealed`."""

    def __init__(self, problem: Mapping[str, Any]) -> None:
        super().__init__(problem["detail"])
        self.problem = dict(problem)
        self.status = problem["status"]
        self.code: str = problem.get("type", "").removeprefix("urn:heldout:")
        self.fields: dict[str, str] = {
            error["field"]: error["message"] for error in problem.get("errors", ())
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem,)


class RunFailed(ServiceError):
    """A run or its test evaluation failed, or was cancelled, while it was waited for."""


def raise_warnings(messages: Iterable[str]) -> None:
    """Attribute each warning to the first calling line outside this package."""
    for message in messages:
        warnings.warn(message, skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))
