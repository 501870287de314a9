"""Other people's quantizers, and a race against them."""

import inspect
import io
import logging
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.machine import installed_version
from bitlathe.bench.results import Result, Unit, against_first
from bitlathe.bench.samples import Inputs, forward
from bitlathe.bench.timing import median_seconds
from bitlathe.integrations.extras import MissingExtra, require
from bitlathe.jit.cache import key_for
from bitlathe.jit.settings import cache_folder


class Unavailable(Exception):
    """A peer cannot run here. The message says why."""


class OfOneTensor(nn.Module):
    """A model as a function from one of its inputs to its main output, as the peers need."""

    def __init__(self, model: nn.Module, keyword: str, others: Inputs | None = None) -> None:
        super().__init__()
        self.model, self.keyword, self.others = model, keyword, others or {}
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return forward(self.model, {self.keyword: x, **self.others})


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
    runtime = _peer("onnxruntime")
    runtime.disable_telemetry_events()
    quantization = _peer("onnxruntime.quantization")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads must not keep spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with _exported(model, x) as exported:
        quantized = exported.with_name("int8.onnx")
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
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def openvino(
    model: nn.Module, x: Tensor, calibration: Sequence[Tensor], *, transformer: bool
) -> Callable[[Tensor], Tensor]:
    """`model`, which maps one tensor to another, as NNCF quantizes it for OpenVINO.

    That takes a minute, so the result is kept in bitlathe's cache folder.
    """
    # Both send telemetry from their import on, unless the package that sends it is absent.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    runtime = _peer("openvino")
    core, versions = runtime.Core(), [runtime.__version__, installed_version("nncf")]
    tensors = *model.state_dict().values(), x, *calibration
    sums = [(tuple(each.shape), each.double().sum().item()) for each in tensors]
    saved = cache_folder() / "peers" / f"{key_for(repr((versions, str(model), sums)))}.xml"
    if not saved.exists():
        nncf = _peer("nncf")
        with _exported(model, x) as exported, redirect_stdout(io.StringIO()):
            quantized = nncf.quantize(
                core.read_model(exported),
                nncf.Dataset([batch.numpy() for batch in calibration]),
                subset_size=len(calibration),
                model_type=nncf.ModelType.TRANSFORMER if transformer else None,
            )
            runtime.save_model(quantized, draft := exported.with_suffix(".xml"), False)
            saved.parent.mkdir(parents=True, exist_ok=True)
            for suffix in (".bin", ".xml"):  # the last says that it is whole
                shutil.move(draft.with_suffix(suffix), saved.with_suffix(suffix))
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other contenders run on
    }
    request = core.compile_model(saved, "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_inputs=True)[0])


def _peer(package: str) -> Any:
    try:
        with _hushed():
            return require(package, "bench")
    except MissingExtra as error:
        raise Unavailable(str(error)) from error


@contextmanager
def _exported(model: nn.Module, x: Tensor) -> Iterator[Path]:
    """The model as an ONNX file, in a folder that lasts for the block."""
    with tempfile.TemporaryDirectory() as folder, _hushed():
        path = Path(folder, "float.onnx")
        try:
            torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
            yield path
        except Exception as error:  # exporters fail in many ways, and none is ours to mend
            raise Unavailable(f"the export failed: {error}".splitlines()[0]) from error


@contextmanager
def _hushed() -> Iterator[None]:
    """Peers announce deprecations and give advice at length."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
