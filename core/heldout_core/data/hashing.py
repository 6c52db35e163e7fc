"""64-bit hashes of cells and rows. A row's hash is a sum, so it ignores the column order."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from heldout_core.arrays import Floats, Mask
from heldout_core.parallel import parallel_map, split_into_blocks

type Hashes = NDArray[np.uint64]
BLOCK_CELLS = 32_768
OPERATIONS_PER_CELL = 8  # an estimate, which determines the thread count


def mix_bits(words: Hashes) -> Hashes:
    """SplitMix64's finalizer."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words ^ (words >> np.uint64(31))


def encode_cells(column: pd.Series[Any], *, loose: bool = False) -> Hashes:
    """Equal for equal cells. `loose` ignores letter case and digits past single precision."""
    if column.dtype.kind == "M":
        return column.to_numpy("datetime64[us]").view(np.uint64)
    if column.dtype.kind == "f":
        return _encode_numbers(column.to_numpy(), loose)
    codes, distinct = pd.factorize(column)
    texts = np.asarray(distinct.str.lower() if loose else distinct, dtype=object)
    return np.append(pd.util.hash_array(texts, categorize=False), np.uint64(0))[codes]


def _encode_numbers(numbers: Floats, loose: bool) -> Hashes:
    # Adding zero turns -0.0 into 0.0, and NaN has many bit patterns.
    numbers = numbers + 0.0
    numbers[np.isnan(numbers)] = np.nan
    words = numbers.view(np.uint64)
    if not loose:
        return words
    rounded = (words + np.uint64(2**28)) & ~np.uint64(2**29 - 1)
    return np.where(numbers == np.rint(numbers), words, rounded)


def fill_cell_hashes(hashes: Hashes, column: pd.Series[Any], *, loose: bool, salt: int = 0) -> None:
    """Numbers are hashed in blocks, so that temporary arrays stay in the cache."""
    is_number = column.dtype.kind == "f"
    cells: Any = column.to_numpy() if is_number else encode_cells(column, loose=loose)

    def fill_block(rows: slice) -> None:
        words = _encode_numbers(cells[rows], loose) if is_number else cells[rows]
        hashes[rows] = mix_bits(words ^ np.uint64(salt))

    blocks = split_into_blocks(len(hashes), BLOCK_CELLS)
    parallel_map(fill_block, blocks, OPERATIONS_PER_CELL * len(hashes))


def hash_cells(frame: pd.DataFrame, *, loose: bool = False) -> Iterator[Hashes]:
    """For each column, hashes that differ from those of the same values under another name."""
    names = [zlib.crc32(str(name).casefold().encode()) for name in frame.columns.tolist()]
    salts, block_width = (
        mix_bits(np.array(names, dtype=np.uint64)),
        BLOCK_CELLS // (len(frame) + 1) + 1,
    )
    # Short columns are hashed in blocks, since selecting one takes longer than hashing it.
    for start in range(0, len(names), block_width):
        block = frame.iloc[:, start : start + block_width]
        block_salts = salts[start : start + block_width]
        if block_width > 1 and all(dtype.kind == "f" for dtype in block.dtypes):
            yield from mix_bits(_encode_numbers(block.to_numpy().T, loose) ^ block_salts[:, None])
            continue
        for (_, column), salt in zip(block.items(), block_salts.tolist(), strict=True):
            hashes = np.empty(len(frame), np.uint64)
            fill_cell_hashes(hashes, column, loose=loose, salt=salt)
            yield hashes


def hash_rows(frame: pd.DataFrame, *, loose: bool = False) -> Hashes:
    row_hashes = np.zeros(len(frame), dtype=np.uint64)
    for hashes in hash_cells(frame, loose=loose):
        row_hashes += hashes
    return row_hashes


def is_in(hashes: Hashes, others: Hashes) -> Mask:
    return pd.Index(hashes).isin(others)
