"""What planning needs to know of a run's images."""

from heldout_core.schema import StoredModel


class ImageContext(StoredModel):
    default_encoder: str
    widths: dict[str, int]
    """The output width of each image encoder that the run's models may use."""
    remedy_backbone: str | None
    """The backbone that a diagnosis tries on a model of pixels."""
    is_array_data: bool
    """Whether the rows are the pixels themselves, which then need no embedding task."""
    image_count: int
    """The number of distinct images in all partitions."""
    shard_count: int
