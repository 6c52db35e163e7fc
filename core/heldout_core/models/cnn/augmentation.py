"""Random changes to an epoch's training images, with torchvision."""

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from heldout_core.models.cnn.spec import AUGMENTATION_FIELDS, CnnSpec

# torchvision applies one set of parameters to a whole tensor, and a call for each image would take
# as long as training on it. So images are changed in this many random groups.
MAX_GROUP_COUNT = 256


def augment_images(images: Tensor, spec: CnnSpec, generator: np.random.Generator) -> Tensor:
    """Return a randomly changed copy of uint8 `images` (rows, height, width, channels)."""
    if not any(getattr(spec, name) for name in AUGMENTATION_FIELDS):
        return images
    augmented = torch.empty_like(images)
    order = torch.tensor(generator.permutation(len(images)), device=images.device)
    for rows in order.chunk(MAX_GROUP_COUNT):
        group = _transform_group(images[rows].permute(0, 3, 1, 2), spec, generator)
        augmented[rows] = group.permute(0, 2, 3, 1)
    return augmented


def _transform_group(images: Tensor, spec: CnnSpec, generator: np.random.Generator) -> Tensor:
    """`images` are (rows, channels, height, width)."""
    if spec.flip and generator.random() < 0.5:
        images = functional.horizontal_flip(images)
    if spec.color_jitter:
        brightness, contrast = 1 + generator.uniform(-spec.color_jitter, spec.color_jitter, 2)
        images = functional.adjust_brightness(images, brightness)
        images = functional.adjust_contrast(images, contrast)
    if not spec.shift and not spec.rotation:
        return images
    # Repeating the edge pixels suits any background, where black would add an artificial border.
    height, width = images.shape[2:]
    margin = spec.shift + (max(height, width) // 2 if spec.rotation else 0)
    images = functional.pad(images, [margin], padding_mode="edge")
    if spec.rotation:
        angle = generator.uniform(-spec.rotation, spec.rotation)
        images = functional.rotate(images, angle, InterpolationMode.BILINEAR)
    top, left = (margin + generator.integers(-spec.shift, spec.shift + 1, 2)).tolist()
    cropped: Tensor = functional.crop(images, top, left, height, width)
    return cropped
