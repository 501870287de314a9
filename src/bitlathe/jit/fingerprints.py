"""Telling what code some generators would write, without running them.

Generating a matmul's IR takes tens of milliseconds, and a model needs dozens of kernels. The IR
follows from bitlathe's source and from the plain data that describes the kernel, so a digest of
those two can find its machine code.
"""

import hashlib
import time
import uuid
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch

from bitlathe.jit.cache import key_for
from bitlathe.jit.targets import TARGETS

_PLAIN = (type(None), bool, int, float, str, bytes, range, torch.dtype)


def source_digest(package: Path) -> str:
    """Without sources, as in a frozen program, it is one that no other process has."""
    sources = [path.read_bytes() for path in sorted(package.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(sources) or uuid.uuid4().bytes).hexdigest()


# Taken on import, since an upgrade may replace the files under a running process.
SOURCE_DIGEST, STARTED = source_digest(Path(__file__).parents[1]), time.time()


class _OpaqueError(Exception):
    """An object may hold more than can be spelled out, as a closure does."""


def fingerprint(value: Any) -> str | None:
    """The same in every process. None unless it is all plain data and bitlathe's own code."""
    known: dict[int, tuple[str, Any]] = {}  # with the object, so that its id is not used again

    def digest(value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in known:  # expressions share their parts, often many times over
            name, *parts = _taken_apart(value)
            known[id(value)] = key_for(name, *map(digest, parts)), value
        return known[id(value)][0]

    try:
        return key_for(SOURCE_DIGEST, digest(value))
    except _OpaqueError:
        return None


def _taken_apart(value: Any) -> tuple[Any, ...]:
    """A name for its kind, and its parts."""
    kind = type(value)
    if kind in (tuple, list):
        return kind.__name__, *value
    if kind is dict:
        return "dict", *value.items()
    if kind is partial:
        return "partial", value.func, value.args, value.keywords
    if kind is MethodType:
        return "method", value.__func__, value.__self__
    if any(value is target for target in TARGETS.values()):
        return "target", value.name
    if kind is FunctionType or isinstance(value, type):
        return "code", _own_name(value)
    if is_dataclass(kind):
        return _own_name(kind), *(getattr(value, field.name) for field in fields(kind))
    if isinstance(value, tuple):
        return _own_name(kind), *value
    if getattr(value, "__dict__", None) == {}:  # it has no state, as a product has none
        return (_own_name(kind),)
    raise _OpaqueError


def _own_name(code: Any) -> str:
    """Lambdas and nested functions have a name in angle brackets, which they may share."""
    name = f"{code.__module__}.{code.__qualname__}"
    if not name.startswith("bitlathe.") or "<" in name:
        raise _OpaqueError
    return name
