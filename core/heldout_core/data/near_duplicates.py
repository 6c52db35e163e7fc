"""Finding the images that are resized, recompressed, slightly cropped or noisy copies.

Low-frequency descriptors of thumbnails propose a few neighbours for each image. Each proposed pair
is aligned and compared pixel by pixel. Labels are not read.
"""

import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dct
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from heldout_core import parallel
from heldout_core.arrays import Floats, Ints, Mask
from heldout_core.data.image_alignment import (
    MIN_ALIGNED_SIDE,
    Planes,
    Warps,
    measure_differences,
)
from heldout_core.data.neighbours import find_neighbours
from heldout_core.readers.image_files import decode_image
from heldout_core.readers.images import Images
from heldout_core.readers.table import Table

type Pixels = NDArray[np.uint8]

THUMBNAIL_SIDE = 48
DESCRIPTOR_SIDE, DESCRIPTOR_FREQUENCIES = 12, 6
# Each image also has the descriptor of this central part, which is nearer to its cropped copies.
CENTER_FRACTION = 0.9
NEIGHBOUR_COUNT = 3
# Limits on `Differences`. Below MAX_PEAK a pair is a copy. Up to MAX_ISOLATED_PEAK it is one if the
# other neighbours differ far more, which they do not for similar items such as plain trousers.
MAX_DETAIL = 0.6
MAX_PEAK, MAX_UNALIGNED_PEAK = 0.07, 0.05
MAX_ISOLATED_PEAK, MAX_PEAK_RATIO = 0.25, 0.36
# The nearest pairs are compared first, until this many have been rejected.
BASE_REJECTIONS, REJECTIONS_PER_IMAGE = 8_000, 0.25
BATCH_CELLS, BLOCK_CELLS = 2**21, 2**18


def add_duplicate_groups(data: Table | Images) -> Table | Images:
    """Set `duplicate_groups`, if `data` has images."""
    if isinstance(data, Images):
        return replace(data, duplicate_groups=group_pixel_arrays(data.pixels))
    if data.image_column:
        groups = group_image_values(data.frame[data.image_column].tolist())
        return replace(data, duplicate_groups=groups)
    return data


@parallel.set_thread_count(parallel.MAX_THREADS)
def group_pixel_arrays(pixels: Pixels) -> Ints:
    """Return a group from 0 for each image of (images, height, width), or with 3 colours last."""
    height, width = pixels.shape[1:3]
    if max(height, width) > THUMBNAIL_SIDE:
        size = min(width, THUMBNAIL_SIDE), min(height, THUMBNAIL_SIDE)
        pixels = np.stack([_make_thumbnail(Image.fromarray(image), size) for image in pixels])
    return _group_thumbnails(pixels.reshape(*pixels.shape[:3], -1))


@parallel.set_thread_count(parallel.MAX_THREADS)
def group_image_values(values: Sequence[bytes]) -> Ints:
    """Return a group from 0 for each value of an image column."""
    sizes, modes = zip(*map(_read_header, values), strict=True)
    width, height = np.median(sizes, axis=0).clip(max=THUMBNAIL_SIDE).astype(int).tolist()
    mode = "RGB" if "RGB" in modes else "L"

    def make_thumbnail(value: bytes) -> Pixels:
        return _make_thumbnail(decode_image(value).convert(mode), (width, height))

    thumbnails = parallel.parallel_map(make_thumbnail, values, np.prod(sizes, axis=1).sum())
    return _group_thumbnails(np.reshape(thumbnails, (len(values), height, width, -1)))


def _read_header(value: bytes) -> tuple[tuple[int, int], str]:
    with Image.open(io.BytesIO(value)) as image:
        return image.size, image.mode


def _make_thumbnail(image: Image.Image, size: tuple[int, int]) -> Pixels:
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def _group_thumbnails(thumbnails: Pixels) -> Ints:
    """`thumbnails` is (images, height, width, channels)."""
    distinct_index = pd.factorize(pd.Series([image.tobytes() for image in thumbnails]))[0]
    thumbnails = thumbnails[np.unique(distinct_index, return_index=True)[1]]
    descriptors = _compute_descriptors(thumbnails)
    groups: Ints = np.arange(len(thumbnails))
    active = groups
    # The copies of one image can fill each other's lists of neighbours, and form several groups.
    # So groups that have grown are searched again, as in Borůvka's algorithm.
    while len(active):
        pairs = _propose_pairs(descriptors[active], groups[active])
        merged_groups = _merge_copies(thumbnails, active[pairs], groups)
        sizes = np.bincount(merged_groups)[merged_groups]
        has_grown = sizes > np.bincount(groups)[groups]
        active = np.flatnonzero(sizes > 1) if has_grown.any() else active[:0]
        groups = merged_groups
    return pd.factorize(groups[distinct_index])[0]


def _to_planes(thumbnails: Pixels) -> Planes:
    return np.ascontiguousarray(thumbnails.transpose(0, 3, 1, 2), dtype=np.float32)


def _compute_descriptors(thumbnails: Pixels) -> Planes:
    """Return (images, views, coefficients): low frequencies of the image and of its center."""
    scale_changes = [0.0]
    if min(thumbnails.shape[1:3]) >= MIN_ALIGNED_SIDE:
        scale_changes.append(CENTER_FRACTION - 1)
    grid = tuple(min(side, DESCRIPTOR_SIDE) for side in thumbnails.shape[1:3])
    y_basis, x_basis = (
        dct(np.eye(side, dtype=np.float32), norm="ortho")[:, :DESCRIPTOR_FREQUENCIES]
        for side in grid
    )
    views = [Warps.make_zoom(scale_change) for scale_change in scale_changes]
    blocks = []
    for block in parallel.split_into_blocks(len(thumbnails), BATCH_CELLS // thumbnails[0].size):
        planes = _to_planes(thumbnails[block])
        spectra = [y_basis.T @ view.sample(planes, grid)[0] @ x_basis for view in views]
        blocks.append(np.stack(spectra, axis=1).reshape(len(planes), len(views), -1))
    return np.concatenate(blocks)


def _propose_pairs(descriptors: Planes, groups: Ints) -> Ints:
    """Return (pairs, 2) of images in different groups, the nearest first."""
    image_count, view_count, _ = descriptors.shape
    points = descriptors.reshape(image_count * view_count, -1)
    images = np.arange(image_count).repeat(view_count)
    neighbours, distances = find_neighbours(points, groups[images], NEIGHBOUR_COUNT)
    order = distances.argsort(axis=None, kind="stable")[: np.isfinite(distances).sum()]
    pairs = np.sort([images[order // NEIGHBOUR_COUNT], images[neighbours.ravel()[order]]], axis=0)
    # One pair stands for its two groups.
    low, high = np.sort(groups[pairs], axis=0)
    return np.asarray(pairs.T[~pd.Index(low * (groups.max() + 1) + high).duplicated()])


def _merge_copies(thumbnails: Pixels, pairs: Ints, groups: Ints) -> Ints:
    """Return `groups`, merged along those of `pairs` that are copies."""
    is_alignable = min(thumbnails.shape[1:3]) >= MIN_ALIGNED_SIDE
    max_peak = MAX_PEAK if is_alignable else MAX_UNALIGNED_PEAK
    peaks, details = np.full((2, len(pairs)), np.nan)
    remaining_rejections = BASE_REJECTIONS + REJECTIONS_PER_IMAGE * len(thumbnails)
    # Merging takes time in proportion to the images, so the number of batches is bounded.
    batch_size = max(BATCH_CELLS // thumbnails[0].size, len(thumbnails) // 20)
    for batch in parallel.split_into_blocks(len(pairs), batch_size):
        indices = batch.start + np.flatnonzero(np.not_equal(*groups[pairs[batch]].T))
        peaks[indices], details[indices] = _compare_pairs(thumbnails, pairs[indices])
        is_copy = (peaks[indices] < max_peak) & (details[indices] < MAX_DETAIL)
        groups = _merge_groups(groups, pairs[indices[is_copy]])
        remaining_rejections -= np.count_nonzero(~is_copy)
        if remaining_rejections < 0:
            break
    is_open = np.not_equal(*groups[pairs].T) & ~np.isnan(peaks)
    pairs, peaks, details = pairs[is_open], peaks[is_open], details[is_open]
    return _merge_groups(groups, pairs[_is_isolated(groups[pairs], peaks) & (details < MAX_DETAIL)])


def _compare_pairs(thumbnails: Pixels, pairs: Ints) -> Floats:
    """Return the two `Differences` of each pair, as (2, pairs)."""

    def compare_block(block: slice) -> Floats:
        first, second = (_to_planes(thumbnails[indices]) for indices in pairs[block].T)
        return np.array(measure_differences(first, second), dtype=float)

    blocks = parallel.split_into_blocks(len(pairs), BLOCK_CELLS // thumbnails[0].size)
    results = parallel.parallel_map(compare_block, blocks, len(pairs) * thumbnails[0].size)
    return np.hstack([np.empty((2, 0)), *results])


def _is_isolated(group_pairs: Ints, peaks: Floats) -> Mask:
    """Whether each pair differs far less than both its groups do from their median neighbour."""
    median_peaks = pd.Series(peaks.repeat(2)).groupby(group_pairs.ravel()).transform("median")
    limits = MAX_PEAK_RATIO * median_peaks.to_numpy().reshape(-1, 2).mean(axis=1)
    return np.asarray(peaks < np.minimum(limits, MAX_ISOLATED_PEAK))


def _merge_groups(groups: Ints, pairs: Ints) -> Ints:
    shape = len(groups), len(groups)
    graph = coo_array((np.ones(len(pairs)), tuple(groups[pairs].T)), shape=shape)
    return np.asarray(connected_components(graph, directed=False)[1][groups], dtype=np.intp)
