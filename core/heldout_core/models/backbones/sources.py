"""Finding a backbone's files, on the Hugging Face hub or in a directory. Nothing imports torch."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import safetensors

from heldout_core.data.image_encoding import Backbone
from heldout_core.errors import Conflict
from heldout_core.schema import Row

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
PREPROCESSOR_FILE = "preprocessor_config.json"
# The model types of transformers whose embedding is the class token, or else the pooled output.
CLASS_TOKEN_TYPES = "deit", "dinov2", "dinov2_with_registers", "dinov3_vit", "vit"
POOLED_TYPES = "convnext", "convnextv2", "regnet", "resnet", "swin", "swinv2"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackboneSources:
    """The backbones that the administrator allows, each with its directory or None for the hub."""

    directories: Mapping[str, Path | None]

    def describe(self, name: str) -> Backbone:
        """Read the backbone's files, after downloading those that are not cached.

        Raises Conflict if they are missing or unusable.
        """
        config_path = self._find_file(name, CONFIG_FILE, None)
        # The hub's cache has a directory for each commit.
        revision = None if self.directories[name] else config_path.parent.name
        weights_path = self._find_file(name, WEIGHTS_FILE, revision)
        try:
            config = json.loads(config_path.read_bytes())
            if "architecture" in config:
                fields = _describe_timm_model(config, weights_path)
            elif config["model_type"] in (*CLASS_TOKEN_TYPES, *POOLED_TYPES):
                preprocessor_path = self._find_file(name, PREPROCESSOR_FILE, revision)
                fields = _describe_transformers_model(
                    config, json.loads(preprocessor_path.read_bytes())
                )
            else:
                model_types = ", ".join(sorted([*CLASS_TOKEN_TYPES, *POOLED_TYPES]))
                reason = f"model_type={config['model_type']!r} is not one of {model_types}"
                raise _build_error(name, reason)
            # Reading the header detects a truncated file.
            safetensors.safe_open(weights_path, "numpy")
            digest = _hash_file(weights_path)
            return Backbone(name=name, revision=revision, weights_sha256=digest, **fields)
        except (LookupError, OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
            logger.warning("Could not read the backbone %s: %r", name, error)
            reason = "its files are not those of a timm or transformers image model"
            raise _build_error(name, reason) from error

    def read_weights(self, backbone: Backbone) -> bytes:
        path = self._find_file(backbone.name, WEIGHTS_FILE, backbone.revision)
        if _hash_file(path) != backbone.weights_sha256:
            reason = f"its {WEIGHTS_FILE} has changed since the run was submitted"
            raise _build_error(backbone.name, reason)
        return path.read_bytes()

    def _find_file(self, name: str, file_name: str, revision: str | None) -> Path:
        if name not in self.directories:
            raise _build_error(name, "it is not in HELDOUT_BACKBONES")
        if (directory := self.directories[name]) is None:
            return _download_file(name, file_name, revision)
        if not (path := directory / file_name).is_file():
            reason = f"its directory in HELDOUT_BACKBONES has no {file_name}"
            raise _build_error(name, reason)
        return path


def _build_error(name: str, reason: str) -> Conflict:
    return Conflict(f"The backbone '{name}' is unavailable: {reason}.")


def _download_file(name: str, file_name: str, revision: str | None) -> Path:
    """A cached file needs no request, so runs keep their weights and work offline."""
    from huggingface_hub import hf_hub_download

    with suppress(FileNotFoundError):
        return Path(hf_hub_download(name, file_name, revision=revision, local_files_only=True))
    try:
        return Path(hf_hub_download(name, file_name, revision=revision))
    # The hub's client raises its own errors, those of its HTTP library, and OSError.
    except Exception as error:
        logger.warning("Could not download %s of %s: %r", file_name, name, error)
        reason = f"{file_name} could not be downloaded from the hub ({type(error).__name__})"
        raise _build_error(name, reason) from error


def _hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_file_version(path, status.st_size, status.st_mtime_ns)


@lru_cache
def _hash_file_version(path: Path, size: int, modified_at: int) -> str:
    """`size` and `modified_at` only invalidate the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe_timm_model(config: Row, weights_path: Path) -> Row:
    preprocessing, width = config["pretrained_cfg"], config["num_features"]
    # Some heads widen the features before the classifier, whose input is the embedding.
    with safetensors.safe_open(weights_path, "numpy") as weights:
        if (key := f"{preprocessing.get('classifier')}.weight") in weights.keys():  # noqa: SIM118
            width = weights.get_slice(key).get_shape()[1]
    return {
        "config": {
            name: config.get(name) for name in ("architecture", "num_classes", "global_pool")
        },
        "input_size": preprocessing["input_size"][-1],
        "channel_means": preprocessing["mean"],
        "channel_deviations": preprocessing["std"],
        "width": width,
    }


def _describe_transformers_model(config: Row, preprocessing: Row) -> Row:
    size = preprocessing.get("crop_size") or preprocessing["size"]
    return {
        "config": {name: value for name, value in config.items() if "label" not in name},
        "input_size": min(size.values()) if isinstance(size, dict) else size,
        "channel_means": preprocessing["image_mean"],
        "channel_deviations": preprocessing["image_std"],
        "width": config.get("hidden_size") or config["hidden_sizes"][-1],
    }
