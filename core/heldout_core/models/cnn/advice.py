"""The variations and the complexity of convolutional networks."""

from heldout_core.models.advice import Advice
from heldout_core.models.base import ImageShape
from heldout_core.models.cnn.spec import AUGMENTATION_FIELDS, CnnSpec
from heldout_core.schema import Row

REGULARIZER_FIELDS = "weight_decay", "label_smoothing", *AUGMENTATION_FIELDS
PIXELS_PER_SHIFT = 16
ROTATION_DEGREES, COLOR_JITTER = 10.0, 0.3
MIN_WEIGHT_DECAY = 0.5


def choose_shift(image_shape: ImageShape) -> int:
    return max(min(image_shape[:2]) // PIXELS_PER_SHIFT, 1)


class CnnAdvice(Advice[CnnSpec]):
    def list_variations(self) -> dict[str, list[Row]]:
        spec = self.spec
        disabled_regularizers = {
            name: type(value)() for name in REGULARIZER_FIELDS if (value := getattr(spec, name))
        }
        budget_name = "updates" if spec.updates else "epochs"
        return {
            "augmentation": self._list_augmentations(),
            "more_capacity": [{"channels": [2 * count for count in spec.channels]}],
            "less_capacity": [{"channels": [max(count // 2, 1) for count in spec.channels]}],
            "stronger_regularization": [
                {"weight_decay": max(4 * spec.weight_decay, MIN_WEIGHT_DECAY)}
            ],
            "weaker_regularization": [disabled_regularizers],
            "longer_training": [{budget_name: 3 * getattr(spec, budget_name)}],
        }

    def _list_augmentations(self) -> list[Row]:
        """Each is tried separately, since a mirror image can be of another class."""
        spec = self.spec
        shift = choose_shift(spec.check_image_shape(self.cost.size.image_shape))
        return [
            {"shift": max(spec.shift, shift)},
            {"flip": True},
            {
                "rotation": max(spec.rotation, ROTATION_DEGREES),
                "color_jitter": max(spec.color_jitter, COLOR_JITTER),
            },
        ]

    def get_complexity(self) -> tuple[float, ...]:
        spec = self.spec
        return (
            self.cost.count_parameters(),
            *(-getattr(spec, name) for name in REGULARIZER_FIELDS),
            spec.get_update_budget(self.cost.size.row_count),
        )
