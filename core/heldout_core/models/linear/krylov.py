"""The Lanczos method for (A + shift · I) x = b. One Krylov subspace serves all shifts."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh_tridiagonal

from heldout_core.arrays import Floats

STEPS_BETWEEN_CHECKS = 4


def solve_shifted_systems(
    multiply_matrix: Callable[[Floats], Floats],
    right_side: Floats,
    shifts: Floats,
    tolerance: float,
    max_steps: int,
) -> Floats | None:
    """Return x for each shift, or None if a residual exceeds `tolerance` after `max_steps`."""
    basis = np.zeros((max_steps, len(right_side)))
    diagonal, off_diagonal = np.zeros((2, max_steps))
    right_side_norm = float(np.linalg.norm(right_side))
    vector, vector_norm = right_side, right_side_norm
    for step_count in range(1, max_steps + 1 if right_side_norm else 0):
        krylov_basis = basis[:step_count]
        krylov_basis[-1] = vector / vector_norm
        vector = multiply_matrix(krylov_basis[-1])
        projections = krylov_basis @ vector
        vector -= projections @ krylov_basis
        vector_norm = float(np.linalg.norm(vector))
        diagonal[step_count - 1], off_diagonal[step_count - 1] = projections[-1], vector_norm
        if step_count % STEPS_BETWEEN_CHECKS == 0 or vector_norm <= tolerance:
            eigenvalues, eigenvectors = eigh_tridiagonal(
                diagonal[:step_count], off_diagonal[: step_count - 1]
            )
            coefficients = (
                right_side_norm * eigenvectors[0] / (eigenvalues + shifts[:, None]) @ eigenvectors.T
            )
            if vector_norm * np.abs(coefficients[:, -1]).max() <= tolerance:
                return np.asarray(coefficients @ krylov_basis)
    return None
