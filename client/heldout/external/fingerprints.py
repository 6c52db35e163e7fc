"""A hash of an object's content, which is the same in every process."""

import copyreg
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# Deeper objects count by their type alone, which also ends reference cycles.
MAX_DEPTH = 24
PICKLE_PROTOCOL = 4


def compute_fingerprint(value: Any) -> str:
    """A pickle's hash would not do: it rejects lambdas, and depends on object identities."""
    digest = hashlib.sha256()
    for token in _iterate_tokens(value, ()):
        digest.update(token.encode(errors="replace") + b"\0")
    return digest.hexdigest()[:16]


def _iterate_tokens(value: Any, parent_ids: tuple[int, ...]) -> Iterator[str]:
    yield type(value).__qualname__
    if value is None or isinstance(value, str | bytes | int | float | slice | range | np.dtype):
        yield repr(value)
    elif isinstance(value, ModuleType | np.ufunc):
        yield value.__name__
    elif id(value) not in parent_ids and len(parent_ids) < MAX_DEPTH:
        for child in _list_children(value):
            yield from _iterate_tokens(child, (*parent_ids, id(value)))
        yield "end"


def _list_children(value: Any) -> list[Any]:
    match value:
        case type():
            # The classes that one function defines differ only in their members.
            is_local = "<locals>" in value.__qualname__
            members = list(filter(_is_defined_member, vars(value).items())) if is_local else []
            return [_get_module_name(value), value.__qualname__, members]
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(map(compute_fingerprint, value))
        case Mapping():
            return sorted(value.items(), key=lambda item: str(item[0]))
        case np.ndarray() | np.generic():
            return [value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
        case np.random.RandomState():
            return [value.get_state()]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return [str(value.dtype), value.detach().cpu().double().numpy()]
    children = [type(value), getattr(value, "__name__", None)]
    if attributes := getattr(value, "__dict__", None):
        return [*children, attributes]
    # An object of a compiled class, such as a date or a pattern, shows its state only in this way.
    with suppress(TypeError):
        reducer = copyreg.dispatch_table.get(type(value))
        children.append(reducer(value) if reducer else value.__reduce_ex__(PICKLE_PROTOCOL))
    return children


def _is_defined_member(member: tuple[str, Any]) -> bool:
    name, value = member
    return isinstance(value, FunctionType) or not name.startswith("_")


def _get_module_name(value: type) -> str:
    """A script's classes are the same when a command imports the script."""
    if value.__module__ != "__main__":
        return value.__module__
    main_module = sys.modules["__main__"]
    spec, path = main_module.__spec__, getattr(main_module, "__file__", "")
    return spec.name if spec else Path(path).stem
