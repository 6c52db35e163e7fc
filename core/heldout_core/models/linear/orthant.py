"""Minimization of a quadratic over an orthant: each weight keeps its sign or becomes zero.

The L1 penalty is linear on an orthant.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.optimize import nnls
from scipy.sparse.linalg import LinearOperator, cg

from heldout_core.arrays import Floats, Ints
from heldout_core.models.linear.problem import LogisticProblem, Point


@dataclass(frozen=True)
class Orthant:
    signs: Floats  # 0 for an intercept, which is free
    parameters: Floats
    pseudo_gradient: Floats  # of the objective, restricted to the orthant
    l2_curvature: Floats


def compute_exact_step(hessian: Floats, orthant: Orthant, damping: float) -> Floats:
    """Return the minimizing step by a dual active-set method. Overwrites `hessian`.

    The Lagrange multipliers of the weights that would change sign solve a nonnegative least-squares
    problem. Constraints are added until no weight changes sign.
    """
    signs = orthant.signs
    parameters = orthant.parameters
    diagonal = hessian.diagonal() + orthant.l2_curvature
    np.fill_diagonal(hessian, diagonal + damping * (diagonal + diagonal.mean()))
    factor = cholesky(hessian.T, lower=True, overwrite_a=True, check_finite=False)
    step = free_step = -lapack.dpotrs(factor, orthant.pseudo_gradient, lower=True)[0]
    bounded, multipliers = np.empty(0, dtype=np.intp), np.empty(0)
    transformed_normals, unbounded_signs = np.empty((len(signs), 0)), signs.copy()
    while len(crossing := np.flatnonzero(unbounded_signs * (parameters + step) < 0)):
        normals = np.zeros((len(signs), len(crossing)), order="F")
        normals[crossing, np.arange(len(crossing))], unbounded_signs[crossing] = signs[crossing], 0
        transformed_normals = np.hstack(
            [transformed_normals, lapack.dtrtrs(factor, normals, lower=True)[0]]
        )
        bounded = np.concatenate([bounded, crossing])
        upper = np.linalg.qr(transformed_normals, mode="r")
        target = lapack.dtrtrs(upper, -(signs * (parameters + free_step))[bounded], trans=1)[0]
        multipliers = nnls(upper, target, maxiter=30 * len(bounded))[0]
        step = (
            free_step
            + lapack.dtrtrs(factor, transformed_normals @ multipliers, lower=True, trans=1)[0]
        )
    at_bound = bounded[multipliers > 0]
    step[at_bound] = -parameters[at_bound]
    return np.asarray(step)


def compute_iterative_step(
    problem: LogisticProblem,
    point: Point,
    orthant: Orthant,
    coordinates: tuple[Ints, Ints],
    damping: float,
) -> Floats:
    """Return a step by conjugate gradients, for working sets that are too large to factorize.

    Weights that would change sign are fixed at zero, and the system is solved again for the others.
    `coordinates` holds each variable's class index and feature index, which is -1 for an intercept.
    """
    active, columns = np.unique(coordinates[1], return_inverse=True)
    features = problem.standardized[active, : problem.n]
    features[0] = 1
    p = problem.compute_curvature(point.probabilities).astype(np.float32)
    indices, n = (coordinates[0], columns), features.shape[1]
    totals = p.sum(axis=0)
    diagonal = ((p * (totals - p)) @ np.square(features).T)[indices] / n + orthant.l2_curvature
    ridge = orthant.l2_curvature + damping * (diagonal + diagonal.mean())

    def multiply_hessian(vector: Floats) -> Floats:
        weights = np.zeros((len(p), len(features)), dtype=np.float32)
        weights[indices] = vector
        logits = weights @ features
        logits = totals * logits - (p * logits).sum(axis=0)
        return np.asarray(((p * logits) @ features.T)[indices] / n + ridge * vector)

    variable_count, signs, parameters = len(diagonal), orthant.signs, orthant.parameters
    step, free = np.zeros(variable_count), np.ones(variable_count, dtype=bool)
    hessian = LinearOperator(
        (variable_count, variable_count), lambda v: free * multiply_hessian(free * v), dtype=float
    )
    jacobi = LinearOperator(
        (variable_count, variable_count), lambda v: v / (diagonal + ridge), dtype=float
    )
    tolerance = 0.05 * np.linalg.norm(orthant.pseudo_gradient)
    for _ in range(8):
        residual = -(orthant.pseudo_gradient + multiply_hessian(step)) * free
        step += cg(hessian, residual, rtol=0, atol=tolerance, maxiter=200, M=jacobi)[0]
        crossing = signs * (parameters + step) < 0
        if not crossing.any():
            break
        step[crossing] = -parameters[crossing]
        free &= ~crossing
    return step
