"""Choosing the fastest kernel for a stack's matrix products."""

from functools import cache

import torch
from torch import Tensor

# Below this many multiplications in a product, oneDNN's set-up outweighs its gain.
MIN_ONEDNN_MULTIPLICATIONS = 800_000


def multiply_batched(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `torch.bmm(left, right)`, computed by oneDNN where that is faster and exact.

    torch's default BLAS leaves AVX-512 unused on AMD processors, where oneDNN is twice as fast.
    """
    is_large = left.numel() * right.shape[2] >= MIN_ONEDNN_MULTIPLICATIONS
    if is_large and left.is_cpu and _is_onednn_exact():
        return _multiply_with_onednn(left, right, out)
    return torch.bmm(left, right, out=out)


def _multiply_with_onednn(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Allow bfloat16, without which torch skips oneDNN. oneDNN rounds to it only with AMX."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        return torch.bmm(left, right, out=out)
    finally:
        backend.fp32_precision = previous_precision


@cache
def _is_onednn_exact() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    finer_than_bfloat16 = torch.full((2, 256, 256), 1 + 2**-20)
    product = _multiply_with_onednn(finer_than_bfloat16, torch.eye(256).repeat(2, 1, 1))
    return torch.equal(product, finer_than_bfloat16)
