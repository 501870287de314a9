"""Graphs as JSON. Reading one builds records and sizes, and runs nothing that the text names.

The text is a list of entries. A plain value stands as it is. Any other entry is a tag, and then the
numbers of the earlier entries that it is made of, so what was one object is one again:

    (5, [5, "a"])   <->   [5, "a", ["list", 0, 1], ["tuple", 0, 2]]
"""

import json
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache, reduce
from importlib import import_module
from typing import Any, cast

import sympy
import torch
from torch import Tensor

from bitlathe.graph.saved import UnsavableError
from bitlathe.graph.views import COUNTER, FAULT
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cells import CELLS
from bitlathe.kernels.cpu.products import Product
from bitlathe.kernels.expressions import Expression, interned

_PLAIN = (type(None), bool, int, float, str)
_LARGEST_CONSTANT = 1 << 20  # bytes
# Objects that are known by their identity.
_NAMED: dict[str, Any] = {
    "counter": COUNTER,
    "fault": FAULT.buffer,
    "cpu": torch.device("cpu"),
    **{f"target {name}": target for name, target in TARGETS.items()},
    **{f"cell {name}": cell for name, cell in CELLS.items()},
    **{
        f"torch {name}": value
        for name, value in vars(torch).items()
        if type(value) in (torch.dtype, torch.layout, torch.memory_format)
    },
}
_NAMES = {id(value): name for name, value in _NAMED.items()}
_OPERATOR = type(torch.ops.aten.add.Tensor)


def encoded(value: Any) -> str:
    entries: list[Any] = []
    numbers: dict[Any, tuple[int, Any]] = {}  # with the object, so that its id is not used again

    def number_of(value: Any) -> int:
        is_plain = type(value) in _PLAIN
        key = repr(value) if is_plain else id(value)
        if key not in numbers:
            if not is_plain:
                tag, *parts = _taken_apart(value)
                entries.append([tag, *[number_of(part) for part in parts]])
            else:
                entries.append(value)
            numbers[key] = len(entries) - 1, value
        return numbers[key][0]

    number_of(value)
    return json.dumps(entries, separators=(",", ":"))


def decoded(text: str) -> Any:
    values: list[Any] = []
    for entry in json.loads(text):
        is_made = type(entry) is list
        values.append(_MAKERS[entry[0]](*[values[n] for n in entry[1:]]) if is_made else entry)
    return values[-1]


def _taken_apart(value: Any) -> tuple[Any, ...]:
    """A tag, and the arguments of its maker."""
    kind = type(value)
    if kind in (tuple, list, frozenset):
        return kind.__name__, *value
    if kind is dict:
        return "dict", *value.items()
    if id(value) in _NAMES or (kind is torch.device and value.type == "cpu"):
        return "named", _NAMES.get(id(value), "cpu")
    if kind is Expression:
        return "expression", value.op, value.dtype, value.operands, value.detail
    if kind is sympy.Symbol:
        return "symbol", value.name, value.assumptions0
    if isinstance(value, sympy.Rational):
        return "rational", value.p, value.q
    if isinstance(value, sympy.Basic) and (value.args or kind.__name__.startswith("Boolean")):
        return "formula", kind, *value.args
    if kind is _OPERATOR:
        return "operator", str(value)
    if kind is Tensor and value.is_contiguous() and value.nbytes <= _LARGEST_CONSTANT:
        content = value.flatten().view(torch.uint8).numpy().tobytes()
        return "tensor", value.dtype, tuple(value.shape), content.hex()
    if isinstance(value, type) and _class_named(value.__module__, value.__qualname__) is value:
        return "class", value.__module__, value.__qualname__
    if (names := _fields_of(cast(Any, kind))) is not None:
        return "record", kind, *(getattr(value, name) for name in names)
    raise UnsavableError(f"it holds a {kind.__name__}")


@cache
def _fields_of(kind: type) -> tuple[str, ...] | None:
    """None unless it is one of bitlathe's own classes of plain data."""
    if not kind.__module__.startswith("bitlathe."):
        return None
    if is_dataclass(kind):
        return tuple(field.name for field in fields(kind))
    return () if issubclass(kind, Product) else getattr(kind, "_fields", None)


def _record(kind: Any, *parts: Any) -> Any:
    if (names := _fields_of(kind)) is None:
        raise ValueError(f"{kind} is no record")
    return kind(**dict(zip(names, parts, strict=True)))


def _formula(kind: Any, *arguments: Any) -> Any:
    if not issubclass(kind, sympy.Basic) or any(type(x) is str for x in arguments):
        raise ValueError(f"{kind} is no formula")  # sympy would evaluate a string
    return kind(*arguments)


def _symbol(name: str, assumptions: dict[str, bool]) -> sympy.Symbol:
    if not name.isidentifier():
        raise ValueError(f"{name!r} is no name")
    return sympy.Symbol(name, **assumptions)


def _class_named(module: str, name: str) -> Any:
    """It imports only from bitlathe itself."""
    if name == "NoneType":
        return type(None)
    owner = import_module(module) if module.startswith("bitlathe.") else sys.modules.get(module)
    found: Any = reduce(lambda x, part: getattr(x, part, None), name.split("."), owner)
    if not isinstance(found, type):
        raise UnsavableError(f"no class is named {name}")
    return found


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], content: str) -> Tensor:
    with torch.inference_mode(False):
        if 0 in shape:  # as a KV cache starts; `frombuffer` refuses it
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(bytearray.fromhex(content), dtype=dtype).view(shape).clone()


_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *items: dict(items),
    "named": _NAMED.__getitem__,
    "expression": interned,
    "symbol": _symbol,
    "rational": lambda p, q: sympy.Rational(int(p), int(q)),
    "formula": _formula,
    "operator": lambda name: reduce(getattr, name.split("."), torch.ops),
    "tensor": _tensor,
    "class": _class_named,
    "record": _record,
}
