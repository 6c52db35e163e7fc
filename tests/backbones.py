"""A tiny backbone with random weights, in the files that a real one has."""

import json

import torch
import transformers

INPUT_SIZE, WIDTH = 28, 16
MEANS, DEVIATIONS = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]


def save_tiny_backbone(directory, seed=0):
    """Return the model, after saving it in `directory`."""
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=2, image_size=INPUT_SIZE
    )
    model = transformers.Dinov2Model(config).eval()
    # With the initial values, the class token would hardly depend on the image.
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2 if parameter.ndim > 1 else 0.5)
    model.save_pretrained(directory)
    preprocessing = {"size": INPUT_SIZE, "image_mean": MEANS, "image_std": DEVIATIONS}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return model
