"""The forward pass of a backbone. Its code is that of timm or transformers, never a download."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import safetensors.torch
import torch

from heldout_core.arrays import Floats, Values
from heldout_core.data.image_encoding import Backbone
from heldout_core.models.backbones.sources import CLASS_TOKEN_TYPES, POOLED_TYPES

MAX_CACHED_NETWORKS = 2
_networks: dict[tuple[str, str], "BackboneNetwork"] = {}


class BackboneNetwork:
    def __init__(self, backbone: Backbone, weights: bytes, device: str) -> None:
        self._backbone, self._device = backbone, device
        build = _build_timm_model if backbone.is_timm_model else _build_transformers_model
        module = build(backbone, safetensors.torch.load(weights))
        self._module = module.eval().requires_grad_(False).to(device)

    def embed(self, pixels: Values, allows_bfloat16: bool) -> Floats:
        """Map uint8 (images, input_size, input_size, 3) to float32 (images, width)."""
        backbone, device = self._backbone, self._device
        means = torch.tensor(backbone.channel_means, device=device)
        deviations = torch.tensor(backbone.channel_deviations, device=device)
        # The permutation leaves the channels last in memory, which is the faster layout.
        inputs = ((torch.tensor(pixels, device=device) / 255 - means) / deviations).permute(
            0, 3, 1, 2
        )
        uses_bfloat16 = allows_bfloat16 and _has_bfloat16_instructions(device)
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, uses_bfloat16):
            outputs = self._module(inputs)
        if backbone.config.get("model_type") in CLASS_TOKEN_TYPES:
            outputs = outputs.last_hidden_state[:, 0]
        elif backbone.config.get("model_type") in POOLED_TYPES:
            outputs = outputs.pooler_output
        return np.asarray(outputs.reshape(len(pixels), backbone.width).float().cpu().numpy())


def load_network(
    backbone: Backbone, read_weights: Callable[[Backbone], bytes], device: str
) -> BackboneNetwork:
    """Keep the latest networks, since loading one takes longer than embedding a few images."""
    key = backbone.describe_function(), device
    network = _networks.pop(key, None) or BackboneNetwork(backbone, read_weights(backbone), device)
    _networks[key] = network
    if len(_networks) > MAX_CACHED_NETWORKS:
        del _networks[next(iter(_networks))]
    return network


@contextmanager
def set_torch_threads(thread_count: int | None) -> Iterator[None]:
    """None keeps the setting of the process."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _has_bfloat16_instructions(device: str) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _build_timm_model(backbone: Backbone, weights: dict[str, torch.Tensor]) -> torch.nn.Module:
    import timm

    config = backbone.config
    # `create_model` would also accept the address of a download.
    create_model = timm.models.model_entrypoint(config["architecture"])
    options = {
        name: config[name] for name in ("num_classes", "global_pool") if config[name] is not None
    }
    model = create_model(pretrained=False, **options)
    model.load_state_dict(weights)
    model.reset_classifier(0)
    assert isinstance(model, torch.nn.Module)
    return model


def _build_transformers_model(
    backbone: Backbone, weights: dict[str, torch.Tensor]
) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config_type = transformers.CONFIG_MAPPING[backbone.config["model_type"]]
    # Only the architecture's own fields, since the generic ones can name code to download.
    fields = config_type().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    config = config_type(**{name: backbone.config[name] for name in fields & {*backbone.config}})
    model, report = transformers.MODEL_MAPPING[config_type].from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    # transformers would initialize them randomly. A class token needs no pooler.
    if missing_keys := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        raise ValueError(f"The weights of backbone '{backbone.name}' lack {missing_keys[0]}")
    assert isinstance(model, torch.nn.Module)
    return model
