"""Settings, each read from the environment variable HELDOUT_<NAME>."""

import os
import re
from pathlib import Path
from typing import Literal

from platformdirs import user_data_path
from pydantic import Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from heldout_core import limits

URL_FORMATS = {
    "database_url": (
        r"sqlite:///.|(postgres|postgresql|postgresql\+psycopg)://",
        "postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:///FILE",
    ),
    "broker_url": (r"rediss?://", "redis://HOST:PORT/0"),
    "artifacts_url": (r"(s3|file)://.|(?!.*://)", "s3://BUCKET/PREFIX, or the path of a directory"),
}
BACKBONE_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="HELDOUT_", env_ignore_empty=True, hide_input_in_errors=True
    )

    home: Path = Field(default_factory=lambda: user_data_path("heldout"))
    database_url: str | None = None
    broker_url: str | None = None
    artifacts_url: str | None = None
    datasets: str = ""
    backbones: str = "facebook/dinov2-small,timm/resnet18.a1_in1k"
    lease_seconds: float = Field(default=10, ge=1)
    turn_seconds: float = Field(default=20, ge=0)
    outage_seconds: float = Field(default=600, ge=0)
    spare_megabytes: int = Field(default=64, ge=0)
    cores: int | None = Field(default=None, ge=1, le=4096)
    reader_megabytes: int = Field(default=limits.READER_BYTES // 2**20, ge=256)
    reader_seconds: float = Field(default=limits.READER_SECONDS, gt=0)
    user_megabytes: int = Field(default=limits.USER_BYTES // 2**20, ge=1)
    user_requests_per_minute: int = Field(default=limits.USER_REQUESTS_PER_MINUTE, ge=1)
    user_open_requests: int = Field(default=limits.USER_OPEN_REQUESTS, ge=1)
    log_level: Literal["info", "warning", "error"] = "warning"
    log_format: Literal["text", "json"] = "text"

    @field_validator("home")
    @classmethod
    def _resolve_home(cls, home: Path) -> Path:
        return home.expanduser().resolve()

    @field_validator(*URL_FORMATS)
    @classmethod
    def _check_url_scheme(cls, url: str | None, validation_info: ValidationInfo) -> str | None:
        pattern, expected_format = URL_FORMATS[str(validation_info.field_name)]
        if url and not re.match(pattern, url):
            # The URL may contain a password, so the message omits it.
            raise ValueError(f"Write {expected_format}")
        return url

    @field_validator("backbones")
    @classmethod
    def _check_backbones(cls, backbones: str) -> str:
        _parse_backbones(backbones)
        return backbones

    @property
    def backbone_directories(self) -> dict[str, Path | None]:
        """The allowed backbones, the default first. Those without a directory are on the hub."""
        return _parse_backbones(self.backbones)

    @property
    def heartbeat_seconds(self) -> float:
        return min(1.0, self.lease_seconds / 10)

    @property
    def dataset_directories(self) -> list[Path]:
        return [
            Path(directory).expanduser()
            for directory in self.datasets.split(os.pathsep)
            if directory
        ]


def _parse_backbones(text: str) -> dict[str, Path | None]:
    if text.strip() == "none":
        return {}
    directories = {}
    for entry in text.split(","):
        name, separator, directory = (part.strip() for part in entry.partition("="))
        if (
            not re.fullmatch(BACKBONE_NAME, name)
            or name == "pixels"
            or (separator and not directory)
        ):
            raise ValueError(
                "Write none, or entries separated by commas, each OWNER/MODEL or NAME=DIRECTORY"
            )
        directories[name] = Path(directory).expanduser() if directory else None
    return directories
