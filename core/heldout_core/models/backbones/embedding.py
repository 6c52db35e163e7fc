"""Computing an image encoder's outputs. Torch is imported only if the encoder is a backbone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np

from heldout_core.arrays import Floats, Values
from heldout_core.data.image_contents import ImageContents, resize_images
from heldout_core.data.image_encoding import PIXELS, Backbone, ImageEncoding
from heldout_core.data.image_values import ImageStore
from heldout_core.errors import Unavailable
from heldout_core.formatting import format_list
from heldout_core.parallel import split_into_blocks

# Larger batches leave the CPU's cache, and delay cancellation.
BATCH_SIZES = {"cpu": 8, "cuda": 64}


def check_packages(backbone: Backbone) -> None:
    """Raise `Unavailable` in a light install, which lacks the packages that run `backbone`."""
    modules = "PIL", "torch", "timm" if backbone.is_timm_model else "transformers"
    if missing_modules := [name for name in modules if find_spec(name) is None]:
        raise Unavailable(
            f"The model's backbone '{backbone.name}' needs {format_list(missing_modules)}. Install "
            "the extra heldout-client[images]. In a clone of Heldout, run: "
            "pip install './client[images]'"
        )


@dataclass(frozen=True)
class Embedder:
    read_weights: Callable[[Backbone], bytes]
    device: str = "cpu"
    thread_count: int | None = None
    """None keeps the setting of the process."""
    allows_bfloat16: bool = False
    raise_if_cancelled: Callable[[], None] = lambda: None

    def embed(
        self, encoding: ImageEncoding, image_encoder: str, contents: Sequence[bytes]
    ) -> Values:
        """Return (images, width): uint8 for `pixels`, and float32 for a backbone."""
        shape = len(contents), encoding.get_width(image_encoder)
        if image_encoder == PIXELS:
            return resize_images(contents, encoding.pixel_shape).reshape(shape)
        embeddings = np.empty(shape, dtype=np.float32)
        if contents:
            self._run_backbone(encoding.backbones[image_encoder], contents, embeddings)
        return embeddings

    def _run_backbone(self, backbone: Backbone, contents: Sequence[bytes], output: Floats) -> None:
        from heldout_core.models.backbones.network import load_network, set_torch_threads

        network = load_network(backbone, self.read_weights, self.device)
        with set_torch_threads(self.thread_count):
            for batch in split_into_blocks(len(contents), BATCH_SIZES[self.device]):
                self.raise_if_cancelled()
                size = backbone.input_size
                pixels = resize_images(contents[batch], (size, size, 3))
                output[batch] = network.embed(pixels, self.allows_bfloat16)


@dataclass(frozen=True)
class RequestImageStore(ImageStore):
    """The images of one prediction request. Each is embedded once for all of a model's members."""

    contents: ImageContents
    encoding: ImageEncoding
    embedder: Embedder
    _embeddings: dict[str, dict[float, Values]] = field(default_factory=dict)

    def load_contents(self, image_ids: Floats) -> list[bytes]:
        return [self.contents[image_id] for image_id in image_ids.tolist()]

    def load_embeddings(self, image_encoder: str, image_ids: Floats) -> Values:
        if image_encoder not in self._embeddings:
            rows = self.embedder.embed(self.encoding, image_encoder, [*self.contents.values()])
            self._embeddings[image_encoder] = dict(zip(self.contents, rows, strict=True))
        embeddings = self._embeddings[image_encoder]
        return np.array([embeddings[image_id] for image_id in image_ids.tolist()])
