"""Other people's quantizers, and a race against them."""

import inspect
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.results import Result, Unit, against_first
from bitlathe.bench.timing import median_seconds
from bitlathe.integrations.extras import MissingExtra, require


class Unavailable(Exception):
    """A peer cannot run here. The message says why."""


def recruit(makers: Mapping[str, Callable[[], Any]]) -> tuple[dict[str, Any], dict[str, str]]:
    """The contenders that could be made, and why each of the others could not."""
    made, skipped = {}, {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except Unavailable as reason:
            skipped[name] = str(reason)
    return made, skipped


def race(
    work: str, unit: Unit, model: nn.Module, x: Tensor, ours: Mapping[str, Any], seconds: float
) -> Result:
    """Time `model(x)` in f32, in each peer, and in `ours`, which is keyed by scheme."""
    others, skipped = recruit(
        {
            # It converts only a module's children, and this may be a bare layer.
            "quantize_dynamic": lambda: quantize_dynamic(nn.Sequential(model))[0],
            "ONNX Runtime int8": partial(onnx_runtime, model, x),
        }
    )
    calls = {"torch f32": model, **others, **{f"bitlathe {name}": ours[name] for name in ours}}
    times = median_seconds({name: partial(call, x) for name, call in calls.items()}, seconds)
    expected = model(x)
    figures = {name: closeness(expected, call(x)) for name, call in calls.items()}
    return against_first(work, unit, times, figures, skipped)


def size_in_bytes(model: nn.Module) -> int:
    """Counts the weights of `quantize_dynamic` too, which are not parameters."""
    weights = (getattr(module, "weight", None) for module in model.modules())
    packed: int = sum(unpack().nbytes for unpack in weights if inspect.ismethod(unpack))
    return bl.report(model).nbytes + packed


def quantize_dynamic(model: nn.Module) -> Any:
    """A copy of `model` with PyTorch's own int8 Linear layers."""
    with _hushed():
        try:
            from torch.ao import quantization

            if torch.backends.quantized.engine == "none":  # on Arm it has to be asked for
                torch.backends.quantized.engine = "qnnpack"
            return quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)
        except (ImportError, RuntimeError) as error:
            raise Unavailable(f"this PyTorch cannot run it: {error}") from error


def onnx_runtime(
    model: nn.Module, x: Tensor, calibration: Sequence[Tensor] = ()
) -> Callable[[Tensor], Tensor]:
    """`model`, which maps one tensor to another, in ONNX Runtime: static int8 if calibrated."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read at import
    try:
        runtime = require("onnxruntime", "bench")
        runtime.disable_telemetry_events()
        quantization = require("onnxruntime.quantization", "bench")
    except MissingExtra as error:
        raise Unavailable(str(error)) from error
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads must not keep spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, _hushed():
        exported, quantized = f"{folder}/float.onnx", f"{folder}/int8.onnx"
        try:
            torch.onnx.export(model, (x,), exported, input_names=["x"], dynamo=False)
            # Weights of seven bits: with eight, its int16 sums can saturate on AVX2.
            weights = {"per_channel": True, "reduce_range": True}
            if calibration:
                feeds = ({"x": batch.numpy()} for batch in calibration)
                reader = SimpleNamespace(get_next=lambda: next(feeds, None))
                unsigned = quantization.QuantType.QUInt8
                quantization.quantize_static(
                    exported, quantized, reader, activation_type=unsigned, **weights
                )
            else:
                quantization.quantize_dynamic(exported, quantized, **weights)
            session = runtime.InferenceSession(quantized, options, ["CPUExecutionProvider"])
        except Exception as error:  # exporters fail in many ways, and none is ours to mend
            raise Unavailable(f"the export failed: {error}".splitlines()[0]) from error
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@contextmanager
def _hushed() -> Iterator[None]:
    """Peers announce deprecations and give advice at length."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
