"""A fused pass over the rows for logits, softmax, loss and gradient. It dominates the fit time.

Rows are processed in blocks, so features are read from memory once. BLAS is several times slower on
products with so few rows of weights, since it first copies the features.
"""

import math

import numpy as np

from heldout_core import parallel
from heldout_core.arrays import Floats, Ints
from heldout_core.compiled import jit_compile

ROWS_PER_BLOCK = 512
# Probabilities are kept above e^-60 to avoid float32 subnormal numbers, which are slow.
LOGIT_RANGE = 60.0
LN2 = math.log(2)
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))


def compute_loss_and_gradient(
    features: Floats,
    active: Ints,
    parameters: Floats,
    requested: Ints,
    targets: Floats,
    row_weights: Floats,
    offsets: Floats | None = None,
    outputs: tuple[Floats, Floats] | None = None,
) -> tuple[float, Floats]:
    """Return the mean cross-entropy against `targets` (K, n) and its gradient (R, 1 + requested).

    `parameters` (R, 1 + active) holds the intercepts and the weights of the `active` features.
    Their logits are added to `offsets` (R, n). With R < K, class 0 has logit zero. `row_weights` is
    empty if all are 1. `outputs` receives the logits (R, n) and the probabilities (K, n).
    """
    (class_count, n), logit_count = targets.shape, len(parameters)
    empty = np.empty((class_count, 0))
    weights = parameters[:, 1:].astype(features.dtype, order="C")
    intercepts = parameters[:, 0].copy()
    logit_offsets = empty if offsets is None else offsets
    logits, probabilities = outputs or (empty, empty)
    arguments = (
        features,
        active,
        weights,
        intercepts,
        requested,
        targets,
        row_weights,
        logit_offsets,
    )

    def evaluate_rows(rows: slice) -> tuple[float, Floats]:
        gradient, bounds = np.zeros((logit_count, 1 + len(requested))), (rows.start, rows.stop)
        return _accumulate_loss_and_gradient(
            *arguments, logits, probabilities, gradient, *bounds
        ), gradient

    losses, gradients = zip(
        *parallel.map_slices(evaluate_rows, n, n * (len(requested) + 8 * class_count)), strict=True
    )
    return sum(losses) / n, sum(gradients[1:], gradients[0]) / n


@jit_compile
def _accumulate_loss_and_gradient(
    features: Floats,
    active: Ints,
    weights: Floats,
    intercepts: Floats,
    requested: Ints,
    targets: Floats,
    row_weights: Floats,
    offsets: Floats,
    logits: Floats,
    probabilities: Floats,
    gradient: Floats,
    first_row: int,
    end_row: int,
) -> float:
    logit_count, class_count = len(weights), len(targets)
    reference_count, loss = class_count - logit_count, 0.0
    sums = np.empty((logit_count, ROWS_PER_BLOCK), features.dtype)
    class_terms = np.empty((class_count, ROWS_PER_BLOCK))
    max_logit = np.empty(ROWS_PER_BLOCK)
    normalizer = np.empty(ROWS_PER_BLOCK)
    target_logit = np.empty(ROWS_PER_BLOCK)
    block_weights = np.empty(ROWS_PER_BLOCK)
    for start in range(first_row, end_row, ROWS_PER_BLOCK):
        stop = min(start + ROWS_PER_BLOCK, end_row)
        row_count, input_weights = stop - start, row_weights[start:stop]
        _multiply_block(weights, features, active, start, stop, sums)
        for i in range(row_count):
            class_terms[0, i] = 0
            target_logit[i] = 0
            normalizer[i] = 0
            max_logit[i] = 0 if reference_count else -np.inf
            block_weights[i] = input_weights[i] if len(input_weights) else 1
        for r in range(logit_count):
            k, intercept, offset = r + reference_count, intercepts[r], offsets[r, start:stop]
            target, output = targets[k, start:stop], logits[r, start:stop]
            for i in range(row_count):
                class_terms[k, i] = logit = (
                    sums[r, i] + intercept + (offset[i] if len(offset) else 0)
                )
                max_logit[i] = logit if logit > max_logit[i] else max_logit[i]
                target_logit[i] += target[i] * logit
            for i in range(len(output)):
                output[i] = class_terms[k, i]
        for k in range(class_count):
            for i in range(row_count):
                class_terms[k, i] = exponential = _compute_exp(
                    max(class_terms[k, i] - max_logit[i], -LOGIT_RANGE)
                )
                normalizer[i] += exponential
        for i in range(row_count):
            loss += block_weights[i] * (
                _compute_log(normalizer[i]) + (max_logit[i] - target_logit[i])
            )
            normalizer[i] = 1 / normalizer[i]
        for k in range(class_count):
            output = probabilities[k, start:stop]
            for i in range(len(output)):
                output[i] = class_terms[k, i] * normalizer[i]
        for r in range(logit_count):
            k = r + reference_count
            target = targets[r + reference_count, start:stop]
            residual_sum = 0.0
            for i in range(row_count):
                sums[r, i] = residual = (
                    class_terms[k, i] * normalizer[i] - target[i]
                ) * block_weights[i]
                residual_sum += residual
            gradient[r, 0] += residual_sum
        _accumulate_gradient(sums, features, requested, start, stop, gradient)
    return loss


@jit_compile
def _multiply_block(
    weights: Floats, features: Floats, active: Ints, start: int, stop: int, sums: Floats
) -> None:
    """Compute `sums` = W X on a block. Unrolling by four features saves loads and stores."""
    row_count, unrolled_count = stop - start, len(active) - len(active) % 4
    for r in range(len(weights)):
        for i in range(row_count):
            sums[r, i] = 0
    for j in range(0, unrolled_count, 4):
        a, b = features[active[j], start:stop], features[active[j + 1], start:stop]
        c, d = features[active[j + 2], start:stop], features[active[j + 3], start:stop]
        for r in range(len(weights)):
            wa, wb, wc, wd = weights[r, j], weights[r, j + 1], weights[r, j + 2], weights[r, j + 3]
            for i in range(row_count):
                sums[r, i] += wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i]
    for j in range(unrolled_count, len(active)):
        a = features[active[j], start:stop]
        for r in range(len(weights)):
            wa = weights[r, j]
            for i in range(row_count):
                sums[r, i] += wa * a[i]


@jit_compile
def _accumulate_gradient(
    residuals: Floats, features: Floats, requested: Ints, start: int, stop: int, gradient: Floats
) -> None:
    """Add `residuals` Xᵀ on a block to `gradient`, for the `requested` features."""
    row_count, last_index = stop - start, len(requested) - 1
    for j in range(0, len(requested), 4):
        a = features[requested[j], start:stop]
        b = features[requested[min(j + 1, last_index)], start:stop]
        c = features[requested[min(j + 2, last_index)], start:stop]
        d = features[requested[min(j + 3, last_index)], start:stop]
        for r in range(len(gradient)):
            sa = sb = sc = sd = residuals.dtype.type(0)
            for i in range(row_count):
                sa += residuals[r, i] * a[i]
                sb += residuals[r, i] * b[i]
                sc += residuals[r, i] * c[i]
                sd += residuals[r, i] * d[i]
            for offset, product in enumerate((sa, sb, sc, sd)):
                if j + offset <= last_index:
                    gradient[r, 1 + j + offset] += product


# The C library's exp and log are scalar. These versions vectorize, with an error below 1e-14.


@jit_compile
def _compute_exp(x: float) -> float:
    exponent = np.rint(x * (1 / LN2))
    reduced, series = x - exponent * LN2, 0.0
    for coefficient in EXP_SERIES:
        series = series * reduced + coefficient
    return series * np.int64((np.int32(exponent) + 1023) << 52).view(np.float64)


@jit_compile
def _compute_log(x: float) -> float:
    exponent = (np.float64(x * math.sqrt(2)).view(np.int64) >> 52) - 1023
    reduced = x * np.int64((1023 - exponent) << 52).view(np.float64)
    ratio, series = (reduced - 1) / (reduced + 1), 0.0
    for coefficient in ATANH_SERIES:
        series = series * (ratio * ratio) + coefficient
    return np.int32(exponent) * LN2 + series * ratio
