"""The settings of a model that the service knows only by a file of its predictions.

No study can fit it, so it is not in `families.py`.
"""

from typing import ClassVar, Literal

from heldout_core.models.base import ModelSpec
from heldout_core.schema import Row

UNCHECKED_NOTE = (
    "The validation scores of uploaded predictions cannot be checked: they are too good if the "
    "model was trained or tuned on the validation rows."
)


class UploadedSpec(ModelSpec):
    family: Literal["uploaded"] = "uploaded"
    name: str
    digest: str
    """Of the predictions, so that other predictions get another model id."""

    is_external: ClassVar[bool] = True

    def get_settings(self) -> Row:
        return {"family": self.family, "name": self.name}

    def get_label(self) -> str:
        return f"'{self.name}' (uploaded)"
