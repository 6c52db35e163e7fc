"""Which near-duplicate images a run keeps together, and its findings about them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from heldout_core.arrays import Ints, Mask
from heldout_core.data.spec import SplitSpec
from heldout_core.formatting import format_count
from heldout_core.schema import Finding

# A group of this size that has this share of a class is the look of that class, as with a fixed
# camera. Three such groups could not fill three partitions.
MIN_DOMINANT_SIZE, MAX_CLASS_SHARE = 5, 1 / 3


@dataclass(frozen=True)
class ImageGroups:
    groups: Ints
    """Each image's group of near-duplicates."""
    findings: list[Finding]
    test_notes: list[str]
    """For the test evaluation."""

    def get_split_groups(self, spec: SplitSpec) -> Ints:
        return np.arange(len(self.groups)) if spec.duplicates == "independent" else self.groups


def resolve_image_groups(
    near_groups: Ints, exact_groups: Ints, strata: Ints, is_test: Mask, spec: SplitSpec
) -> ImageGroups:
    """Each array has a value for each image. `is_test` marks the test images that the user gave."""
    groups, findings = near_groups, []
    if spec.duplicates == "auto":
        is_dominant = _mask_dominant_groups(near_groups, strata, is_test)
        groups = pd.factorize(np.where(is_dominant, -1 - exact_groups, near_groups))[0]
        if groups.max() > near_groups.max():
            message = (
                f"{is_dominant.sum():,} images look so much alike that they form most of their "
                "classes, so only exact copies among them stay together. If they are copies of a "
                "few originals, the scores are too good: set split.duplicates to 'together'."
            )
            findings.append(Finding(code="similar_images", message=message))
    sizes = np.bincount(groups)
    if sizes.max() == 1:
        return ImageGroups(groups, findings, [])
    message = (
        f"{sizes[sizes > 1].sum():,} images are in "
        f"{format_count(len(sizes[sizes > 1]), 'group')} of near-duplicates. "
    )
    if spec.duplicates == "independent":
        message += "As asked, they are split independently, which can inflate scores."
    elif is_test.any():
        message += "The given partitions are kept. Within them, each group stays on one side."
    else:
        message += (
            "Each group stays on one side of every split, so no model is scored on a copy of an "
            "image that it trained on."
        )
    findings.insert(0, Finding(code="near_duplicates", message=message))
    if not (overlap_count := np.isin(groups[is_test], groups[~is_test]).sum()):
        return ImageGroups(groups, findings, [])
    note = (
        f"{overlap_count:,} of {is_test.sum():,} test images have a near-duplicate among the "
        "training or validation images, which can inflate the test scores."
    )
    findings.append(Finding(code="copies_across_files", message=note))
    return ImageGroups(groups, findings, [note])


def _mask_dominant_groups(groups: Ints, strata: Ints, is_test: Mask) -> Mask:
    rows = pd.DataFrame({"group": groups, "stratum": strata})[~is_test]
    sizes = rows.groupby(["group", "stratum"])["group"].transform("size")
    class_sizes = rows.groupby("stratum")["group"].transform("size")
    is_dominant = (sizes >= MIN_DOMINANT_SIZE) & (sizes > MAX_CLASS_SHARE * class_sizes)
    return np.isin(groups, rows["group"][is_dominant])
