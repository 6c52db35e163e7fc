"""Parallel array operations on the threads that are allocated to the current task.

BLAS is limited to one thread, since its idle threads busy-wait and slow the other workers.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import pairwise

import joblib

MAX_THREADS = 8
# With fewer cells, dispatching to a thread takes as long as the computation.
MIN_CELLS_PER_THREAD = 500_000
# Slices start on a cache line if their array does.
SLICE_ALIGNMENT = 16

cpu_count: Callable[[], int] = cache(joblib.cpu_count)
_thread_count = ContextVar("threads", default=1)
_pool = ThreadPoolExecutor(MAX_THREADS - 1)


@contextmanager
def set_thread_count(thread_count: int) -> Iterator[None]:
    token = _thread_count.set(min(thread_count, cpu_count()))
    try:
        yield
    finally:
        _thread_count.reset(token)


def get_thread_count() -> int:
    return _thread_count.get()


def map_slices[Result](
    function: Callable[[slice], Result], length: int, cell_count: float
) -> list[Result]:
    """Apply `function` to consecutive slices of range(length). `cell_count` is the total work."""
    slice_count = int(min(get_thread_count(), cell_count / MIN_CELLS_PER_THREAD, length))
    if slice_count <= 1:
        return [function(slice(0, length))]
    alignment = SLICE_ALIGNMENT if length > 8 * SLICE_ALIGNMENT * slice_count else 1
    starts = [
        length * index // slice_count // alignment * alignment for index in range(slice_count)
    ]
    first_slice, *other_slices = (slice(*bounds) for bounds in pairwise([*starts, length]))
    with set_thread_count(1):
        futures = [_pool.submit(copy_context().run, function, block) for block in other_slices]
        return [function(first_slice), *(future.result() for future in futures)]


def split_into_blocks(length: int, block_size: int) -> list[slice]:
    return [slice(start, min(start + block_size, length)) for start in range(0, length, block_size)]


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], cell_count: float
) -> list[Result]:
    slice_results = map_slices(
        lambda block: [function(item) for item in items[block]], len(items), cell_count
    )
    return [result for part in slice_results for result in part]
