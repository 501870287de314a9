"""torch's layers with a quantized weight, which they hand straight to a kernel."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bitlathe.formats.scheme import Scheme, as_scheme
from bitlathe.nn._hooks import add_hooks
from bitlathe.nn._weight import Arrangement, QuantizedWeight, quantize_weight
from bitlathe.ops import embedding, linear


class _NotDistributable:
    def __bool__(self) -> bool:
        raise TypeError(
            "a quantized layer cannot be made of DTensors; save the model, give it a `tp_plan` if "
            "it has none, and use bitlathe.load(folder, device_mesh=mesh)"
        )


class _QuantizedLayer(nn.Module):
    weight: Tensor
    _distribute_module_applied = _NotDistributable()  # what `parallelize_module` looks at first

    def __init__(self, *args: Any, scheme: Scheme | str = "int8", **kwargs: Any) -> None:
        scheme = as_scheme(scheme)
        super().__init__(*args, **kwargs)
        self.weight = quantize_weight(self.weight, scheme, self._arrange())
        add_hooks(self)

    def _arrange(self) -> Arrangement:
        return Arrangement.of(self.weight.shape)

    def extra_repr(self) -> str:
        if not isinstance(self.weight, QuantizedWeight):
            return super().extra_repr()
        return f"{super().extra_repr()}, {self.weight._qweight._header.format}"


class Linear(_QuantizedLayer, nn.Linear):
    """`torch.nn.Linear` with a frozen, quantized weight. `bitlathe.quantize` makes these.

    The constructor takes torch's arguments and `scheme=`, and quantizes torch's initial weights.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not is_dynamo_compiling() and type(input) is Tensor:
            parameters = self._parameters  # an attribute of a module takes a microsecond to find
            weight: Any = parameters.get("weight")
            usual = type(weight) is QuantizedWeight and weight._matrix_axes == (0, 1)
            if usual and "bias" in parameters:
                return linear(input, weight._qweight, parameters["bias"])
        return super().forward(input)


class Embedding(_QuantizedLayer, nn.Embedding):
    """`torch.nn.Embedding` with a frozen, quantized table. Only the rows in use are decoded.

    The constructor takes torch's arguments and `scheme=`, and quantizes torch's initial weights.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not is_dynamo_compiling() and type(input) is Tensor and self.max_norm is None:
            weight: Any = self._parameters.get("weight")
            if type(weight) is QuantizedWeight and weight._matrix_axes == (0, 1):
                return embedding(input, weight._qweight)
        return super().forward(input)
