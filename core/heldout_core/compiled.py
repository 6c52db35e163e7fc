"""Numba compilation, for loops that would take NumPy many passes over memory."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

# The light install omits Numba, which takes 200 MB. It trains nothing, so it runs few loops.
HAS_NUMBA = find_spec("numba") is not None
# Sums may be reordered, so that they vectorize. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


def jit_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function`. Numba's cache tracks one file, so it must not call other files' loops."""
    if not HAS_NUMBA:
        return function
    import numba

    jit = partial(numba.njit, function, nogil=True, **_OPTIONS)
    try:
        return cast(Function, jit(cache=True))
    except RuntimeError:
        # No cache directory is writable, as in a read-only container, so each process recompiles.
        return cast(Function, jit())
