"""Comparing pairs of thumbnails after aligning them by a scale and a shift on each axis."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion

type Planes = NDArray[np.float32]

# The blur, in cells of the sampling grid. It suppresses noise and resampling artifacts.
BLUR = 0.8
COARSE_SIDE = 12
COARSE_ITERATIONS, FINE_ITERATIONS = 4, 3
# As fractions of a side. They cover a crop of a fifth.
MAX_SCALE_CHANGE, MAX_SHIFT = 0.25, 0.125
DAMPING = 1e-3
# Smaller images of one class often differ by no more than a scale and a shift.
MIN_ALIGNED_SIDE = 20
MAX_BLUR = 1.5
ROUNDING_VARIANCE = 0.02


class Differences(NamedTuple):
    peak: Planes
    """The largest difference in a pixel, over the range of the pixels."""
    detail: Planes
    """The norm of the difference in high frequencies, over their norm. 2 if they are unrelated."""


@dataclass(frozen=True)
class Warps:
    """Maps the position x, from -0.5 to 0.5, to x + scale_change * x + shift."""

    scale_changes: Planes  # (pairs, 2 axes)
    shifts: Planes  # (pairs, 2 axes)

    @classmethod
    def make_zoom(cls, scale_change: float) -> Self:
        """One warp about the center, which is broadcast to all pairs."""
        return cls(np.full((1, 2), scale_change, np.float32), np.zeros((1, 2), np.float32))

    def sample(self, images: Planes, grid: tuple[int, ...]) -> tuple[Planes, Planes]:
        """Resample `images` (pairs, channels, height, width) on `grid`, with a Gaussian kernel.

        Also returns a mask (pairs, 1, *grid) of the points that lie inside the images.
        """
        kernels, masks = [], []
        for axis, (side, point_count) in enumerate(zip(images.shape[2:], grid, strict=True)):
            points = _list_centers(point_count)
            points = (
                points + self.scale_changes[:, axis, None] * points + self.shifts[:, axis, None]
            )
            inside_points = points.clip(-0.5, 0.5)
            distances = (inside_points[..., None] - _list_centers(side)) * (point_count / BLUR)
            # The bound avoids subnormal numbers, which are slow.
            kernel = np.exp(-0.5 * np.minimum(distances**2, 40))
            kernels.append((kernel / kernel.sum(axis=2, keepdims=True))[:, None])
            masks.append((np.abs(points) < 0.5 - 0.25 / point_count).astype(np.float32))
        mask = masks[0][:, None, :, None] * masks[1][:, None, None, :]
        return kernels[0] @ images @ kernels[1].swapaxes(2, 3), mask


IDENTITY = Warps.make_zoom(0)


def _estimate_warps(first: Planes, second: Planes) -> Warps:
    """Minimize |warp(second) - first|² by the Lucas-Kanade method, from coarse to fine."""
    first, second = first.mean(axis=1, keepdims=True), second.mean(axis=1, keepdims=True)
    warps, shape = IDENTITY, first.shape[2:]
    levels = [
        ((COARSE_SIDE, COARSE_SIDE), COARSE_ITERATIONS),
        ((min(shape[0], 2 * COARSE_SIDE), min(shape[1], 2 * COARSE_SIDE)), FINE_ITERATIONS),
    ]
    for grid, iteration_count in levels:
        reference = IDENTITY.sample(first, grid)[0]
        # Near the optimum both images have the same gradients, so the Jacobian is constant.
        y_slopes, x_slopes = np.gradient(reference, 1 / grid[0], 1 / grid[1], axis=(2, 3))
        y, x = _list_centers(grid[0])[:, None], _list_centers(grid[1])
        jacobian = np.concatenate([y_slopes * y, x_slopes * x, y_slopes, x_slopes], axis=1)
        for _ in range(iteration_count):
            warped, mask = warps.sample(second, grid)
            masked = (jacobian * mask).reshape(len(first), 4, -1)
            hessians = (masked @ masked.swapaxes(1, 2)).astype(float)
            ridge = DAMPING * np.trace(hessians, axis1=1, axis2=2) + 1
            hessians += ridge[:, None, None] * np.eye(4)
            gradients = masked @ (reference - warped).reshape(len(first), -1, 1)
            steps = np.linalg.solve(hessians, gradients)[..., 0].astype(np.float32)
            warps = Warps(
                (warps.scale_changes + steps[:, :2]).clip(-MAX_SCALE_CHANGE, MAX_SCALE_CHANGE),
                (warps.shifts + steps[:, 2:]).clip(-MAX_SHIFT, MAX_SHIFT),
            )
    return warps


def measure_differences(first: Planes, second: Planes) -> Differences:
    """Compare `first` and `second` (pairs, channels, height, width) where they overlap."""
    grid, axes = first.shape[2:], (1, 2, 3)
    is_alignable = min(grid) >= MIN_ALIGNED_SIDE
    warps = _estimate_warps(first, second) if is_alignable else IDENTITY
    reference = IDENTITY.sample(first, grid)[0]
    warped, mask = warps.sample(second, grid)
    residuals = reference - warped
    details = _extract_details((reference + warped) / 2)
    if is_alignable:
        # The kernel is cut off at either image's border.
        mask = binary_erosion(mask, np.ones((1, 1, 3, 3))).astype(np.float32)
    details *= mask
    # The constant stands for rounding errors, and makes two blank images equal.
    detail_energies = np.square(details).sum(axes) + ROUNDING_VARIANCE * reference[0].size
    if is_alignable:
        # Resizing blurs one image, which adds a multiple of the details to the residuals.
        blurs = ((residuals * details).sum(axes) / detail_energies).clip(-MAX_BLUR, MAX_BLUR)
        residuals -= blurs[:, None, None, None] * details
    return Differences(
        np.abs(residuals * mask).max(axes) / (np.ptp(reference, axis=axes) + 1),
        np.sqrt(np.square(_extract_details(residuals) * mask).sum(axes) / detail_energies),
    )


def _extract_details(images: Planes) -> Planes:
    return images - IDENTITY.sample(images, images.shape[2:])[0]


def _list_centers(side: int) -> Planes:
    return ((np.arange(side) + 0.5) / side - 0.5).astype(np.float32)
