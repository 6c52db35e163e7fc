"""The worker's hardware and package versions, for the report's reproducibility section."""

import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from heldout_core.parallel import cpu_count
from heldout_core.schema import Row

PACKAGES = ("heldout", "numpy", "scipy", "pandas", "scikit-learn", "torch")


@cache
def describe_machine(device: str) -> Row:
    hardware_parts = [
        _get_processor_name(),
        f"{cpu_count()} cores",
        f"{platform.system()} {platform.machine()}",
    ]
    if device == "cuda":
        hardware_parts.append(get_device_name(device))
    versions = [
        f"Python {platform.python_version()}",
        *(f"{package} {version(package)}" for package in PACKAGES),
    ]
    return {"hardware": ", ".join(filter(None, hardware_parts)), "versions": ", ".join(versions)}


@cache
def get_device_name(device: str) -> str:
    return (
        torch.cuda.get_device_name()
        if device == "cuda"
        else _get_processor_name() or platform.machine()
    )


def _get_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor()
