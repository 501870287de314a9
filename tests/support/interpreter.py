"""What Triton's interpreter lacks: bfloat16 arithmetic, rounding to small floats, libdevice."""

import ml_dtypes
import numpy as np
import triton.language as tl
from scipy import special
from triton.language.extra import libdevice
from triton.runtime import interpreter

_FLOATS = {
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
}
_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "fmod")},
    **{name: getattr(special, name) for name in ["erf", "erfc", "erfinv", "erfcinv"]},
    **{"asin": np.arcsin, "acos": np.arccos, "atan2": np.arctan2, "pow": np.power},
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


def _convert_float(data, source, target, _rounding=None):
    values = np.ascontiguousarray(data).view(_FLOATS[source.name]).astype(np.float32)
    return values.astype(_FLOATS[target.name]).view(f"uint{target.primitive_bitwidth}")


def _widened(handle):
    if handle.dtype.scalar.name not in _FLOATS:
        return handle
    data = _convert_float(handle.data, handle.dtype.scalar, tl.float32).view(np.float32)
    return interpreter.TensorHandle(data, tl.float32)


def _library_function(function):
    def call(*operands):
        data = function(*(operand.handle.data.astype(np.float64) for operand in operands))
        handle = interpreter.TensorHandle(data.astype(np.float32), tl.float32)
        return tl.tensor(handle, operands[0].type)

    return call


def complete(monkeypatch):
    dot, patch_tensor = interpreter.InterpreterBuilder.create_dot, interpreter._patch_lang_tensor

    call = interpreter.InterpretedFunction.__call__

    def quick_call(self, *arguments, **options):
        """Triton patches its whole language again for each inner call: most of a test's time."""
        if self.fn.__module__.startswith("bitlathe"):
            return self.rewrite()(*arguments, **options)
        return call(self, *arguments, **options)

    def wide_dot(self, a, b, *rest):
        return dot(self, _widened(a), _widened(b), *rest)

    def patch_index(tensor, scope):  # Triton 3.6 takes `int` of an array, which NumPy 2.4 refuses
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_convert_float", _convert_float)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", wide_dot)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", quick_call)
    for name, function in _LIBDEVICE.items():
        monkeypatch.setattr(libdevice, name, _library_function(function))
