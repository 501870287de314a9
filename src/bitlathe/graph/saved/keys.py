"""Spelling out all that a trace depended on, in words that are the same in every process."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch

from bitlathe.dispatch.isa import limits, target_objection
from bitlathe.graph.saved import UnsavableError
from bitlathe.graph.specs import MODEL_LIBRARIES
from bitlathe.jit.cache import key_for
from bitlathe.jit.fingerprints import SOURCE_DIGEST, STARTED
from bitlathe.jit.targets import TARGETS

_PLAIN = (type(None), bool, int, float, str, bytes)


def key_of(classes: Iterable[type], *parts: Any) -> str:
    """For a trace through modules of these classes, which also depended on `parts`."""
    setting = sys.version, *map(_installed_version, ("torch", "sympy", *sorted(MODEL_LIBRARIES)))
    # Lowering chooses kernels, and keeps the reasons for `explain`.
    targets = limits(), [*map(target_objection, TARGETS.values())]
    attention = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()
    code = (line for name in _modules_behind(classes) for line in _code_of(name))
    return key_for(repr((setting, targets, attention)), SOURCE_DIGEST, *code, _spelled(parts))


@cache
def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _version_of(path: Path) -> tuple[str, int, int]:
    """Python's own test of whether a source has changed."""
    status = path.stat()
    if status.st_mtime > STARTED:
        raise UnsavableError(f"{path} has changed since the program started")
    return str(path), status.st_size, status.st_mtime_ns


def _modules_behind(classes: Iterable[type]) -> list[str]:
    """The libraries' files that define these classes, and all that those import from.

    Of torch, whose files import all of it, only the classes' own and the operators' count.
    """
    found, waiting = set[str](), list[Any](classes)
    homes = {x.__module__ for kind in waiting for x in kind.__mro__}
    of_torch = {"torch", "torch.nn.functional", *(x for x in homes if x.startswith("torch."))}
    while waiting:
        code = waiting.pop()
        for name in {x.__module__ for x in getattr(code, "__mro__", [code])} - found:
            if str(name).partition(".")[0] in MODEL_LIBRARIES and name in sys.modules:
                found.add(name)
                values = list(vars(sys.modules[name]).values())
                waiting += (x for x in values if issubclass(type(x), type | FunctionType))
    return sorted(found | of_torch)


def _code_of(name: str) -> Iterator[str]:
    """The file, and each function that it or its classes hold: any of them may be a patch."""
    module = sys.modules[name]
    yield repr(module.__file__ and _version_of(Path(module.__file__)))
    values = list(vars(module).values())
    classes = (x for x in values if issubclass(type(x), type) and x.__module__ == name)
    for namespace in (vars(module), *map(vars, classes)):
        for attribute, value in list(namespace.items()):
            # Dynamo leaves functions of its own, with such names, where it has read code.
            if type(value) is FunctionType and not attribute.startswith("__"):
                _require_installed(value)
                yield f"{attribute} {value.__code__.co_filename} {value.__code__.co_firstlineno}"
            elif type(value) in (partial, BuiltinFunctionType):
                yield f"{attribute} {_spelled(value)}"


def _require_installed(function: FunctionType) -> None:
    """A user's own function may read anything, and be another tomorrow."""
    library = str(function.__globals__.get("__name__")).partition(".")[0]
    is_known = library in MODEL_LIBRARIES or library in ("bitlathe", "torch")
    is_installed = "-packages" in function.__code__.co_filename
    if not (is_known or is_installed or library in sys.stdlib_module_names):
        raise UnsavableError(f"{function.__qualname__} is a patch from {library}")


def _spelled(value: Any, within: tuple[Any, ...] = ()) -> str:
    """`within` has the functions whose closures lead here."""
    kind = type(value)
    if kind in _PLAIN:
        return repr(value)
    if isinstance(value, tuple | list):
        items = [repr(x) if type(x) in _PLAIN else _spelled(x, within) for x in value]  # quicker
        return f"({','.join(items)})"
    if isinstance(value, type | BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, set | frozenset):
        return repr(sorted(_spelled(item, within) for item in value))
    if kind is dict:
        return _spelled(list(value.items()), within)
    if kind is partial:
        return _spelled((value.func, value.args, value.keywords), within)
    if kind is MethodType:
        return _spelled((type(value.__self__), value.__func__), within)
    if kind is CodeType:
        return _spelled((value.co_filename, value.co_code, value.co_names, value.co_consts))
    if kind is FunctionType:
        cells = [] if value in within else [*map(_contents, value.__closure__ or ())]
        return _spelled((value.__code__, cells), (*within, value))
    if within:  # a decorator's logger or cache
        return _spelled(kind)
    if " at 0x" in (text := repr(value)):
        raise UnsavableError(f"nothing tells one {kind.__name__} from another")
    return text


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable was never assigned
        return None
