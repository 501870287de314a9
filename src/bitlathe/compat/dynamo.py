"""The private names of torch's tracers: TorchDynamo, fake tensors and symbolic sizes.

Importing this takes a second, so only `compile` does. No public interface could replace these
names. If one is missing the import fails, and the way round is that the model runs eagerly.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

import sympy
import torch
from torch._C import _AutoDispatchBelowAutograd, _set_grad_enabled
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, optimize
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy  # type: ignore[attr-defined]
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch._subclasses.fake_tensor import log as _fake_tensor_log
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, guard_scalar
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "Max",
    "Min",
    "PythonPrinter",
    "ShapeEnv",
    "compile_lock",
    "detect_fake_mode",
    "guard_scalar",
]

NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)
SET_GRAD_ENABLED = _set_grad_enabled  # what `torch.no_grad()` becomes in a graph

# Symbolic sizes


def new_size(sizes: ShapeEnv, name: str, example: int) -> Any:
    symbol = sizes.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    return sizes.create_symintnode(symbol, hint=example)


def symbols_of(size: torch.SymInt) -> list[sympy.Symbol]:
    """The one that it began as, and any that tracing has since found it equal to."""
    return [x for x in (size.node._expr, size.node.expr) if isinstance(x, sympy.Symbol)]


# Fake tensors


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Operators run on fake tensors. A dispatch mode gets composite ones whole."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        mode,
        enable_python_dispatcher(),
        _AutoDispatchBelowAutograd(),
        _quiet_fake_tensors(),
    ):
        yield


@contextmanager
def _quiet_fake_tensors() -> Iterator[None]:
    """They log each error that they raise. Other threads' messages pass."""
    tracer = threading.get_ident()
    _fake_tensor_log.addFilter(of_others := lambda record: record.thread != tracer)
    try:
        yield
    finally:
        _fake_tensor_log.removeFilter(of_others)


# TorchDynamo

# Is given the code of a frame, and a function that compiles it. Returns None to run it eagerly.
Supervisor = Callable[[CodeType, Callable[[], Any]], Any]


def supervised(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    supervisor: Supervisor,
    *,
    dynamic: bool | None,
    **settings: Any,
) -> Callable[..., Any]:
    """`torch.compile(function)`, with each frame compiled by way of `supervisor`.

    An error that escaped from Dynamo would end a call of which a part may have run already.
    """
    context: Any = optimize(backend, dynamic=dynamic)
    if (convert := getattr(context, "callback", None)) is None:  # TORCHDYNAMO_DISABLE is set
        return function
    patched = config.patch(settings)

    def callback(frame: Any, *args: Any, **kwargs: Any) -> Any:
        def compile_frame() -> Any:
            with compile_lock, patched, _compiling_unannounced():
                return convert(frame, *args, **kwargs)

        eagerly = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)  # with all that it calls
        result = supervisor(frame.f_code, compile_frame)
        return result or ConvertFrameReturn(eagerly, apply_to_code=False)

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    return context(function)  # type: ignore[no-any-return]


@contextmanager
def _compiling_unannounced() -> Iterator[None]:
    """From torch 2.13 on, Dynamo makes `torch.compiler.is_compiling()` true in every thread.

    transformers then keeps each thread's hidden states in one global variable. The code that Dynamo
    traces is told without that flag, so we leave it down. The caller holds `compile_lock`.
    """
    names = vars(torch.compiler)
    announce: Callable[[], AbstractContextManager[None]] | None = names.get(_ANNOUNCE)
    if announce is None:
        yield
        return
    names[_ANNOUNCE] = nullcontext
    try:
        yield
    finally:
        names[_ANNOUNCE] = announce


_ANNOUNCE = "_compile_session_context"
