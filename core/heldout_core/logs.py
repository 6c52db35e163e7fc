"""Log records with fields, such as a run's id, as text or as JSON lines on standard error."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from heldout_core.settings import Settings

PACKAGES = ("heldout", "heldout_api", "heldout_core", "heldout_worker")
_fields: ContextVar[Mapping[str, object]] = ContextVar("fields")


@contextmanager
def bind_fields(**fields: object) -> Iterator[None]:
    """Add `fields` to every record that any module logs inside the block."""
    token = _fields.set({**_fields.get({}), **fields})
    try:
        yield
    finally:
        _fields.reset(token)


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level.upper())


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _format_timestamp(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_fields.get({}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={value}" for name, value in _fields.get({}).items())
        return " ".join([_format_timestamp(record), record.levelname, record.getMessage(), *fields])


def _format_timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
