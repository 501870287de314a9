"""The kinds of layer whose weights can be quantized. A kind is one row of `KINDS`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

import bitlathe.nn
from bitlathe.models.computed import computed_weights
from bitlathe.nn._conv import CONVOLUTIONS, arrange_filter
from bitlathe.nn._weight import Arrangement, RecurrentArrangement

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Kind:
    """`arrange` fixes how checkpoints hold the weight, so it can never change for a kind."""

    name: str
    weights: Callable[[nn.Module], Sequence[str]]  # none if the module is not of this kind
    arrange: Callable[[nn.Module, Shape], Arrangement] = lambda _, shape: Arrangement.of(shape)
    lookup: bool = False  # a table, which gets 8 bits under a narrower scheme
    any_size: bool = False  # a filter is used at every pixel, so even a small one gains


def _instances(
    classes: type | tuple[type, ...], *names: str
) -> Callable[[nn.Module], Sequence[str]]:
    return lambda module: names if isinstance(module, classes) else ()


def _conv1d_weights(module: nn.Module) -> Sequence[str]:
    """GPT-2's linear layer, known by name because model code often carries its own copy."""
    named = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
    return ("weight",) if named and getattr(getattr(module, "weight", None), "ndim", 0) == 2 else ()


def _arrange_attention(module: nn.Module, shape: Shape) -> Arrangement:
    """Query, key and value are a stack, since torch splits them for cross-attention."""
    rows, columns = shape
    if rows == 3 * columns == 3 * getattr(module, "embed_dim", 0):
        return Arrangement(shape, (0, 1), (3, rows // 3, columns))
    return Arrangement.of(shape)


def _expert_weights(module: nn.Module) -> Sequence[str]:
    name = type(module).__name__.lower()
    if not ("expert" in name or "moe" in name or hasattr(module, "num_experts")):
        return ()
    return [
        name for name, value in module._parameters.items() if value is not None and value.dim() == 3
    ]


def _arrange_experts(module: nn.Module, shape: Shape) -> Arrangement:
    by_input = type(module).__name__ in ("Llama4TextExperts", "AriaGroupedExpertsGemm")
    return Arrangement.of(shape, transposed=bool(getattr(module, "is_transposed", by_input)))


def _recurrent_weights(module: nn.Module) -> Sequence[str]:
    if isinstance(module, nn.RNNBase):
        names = [*module._parameters, *computed_weights(module)]
        return [name for name in names if re.fullmatch(r"weight_.._l\d+(_reverse)?", name)]
    return ("weight_ih", "weight_hh") if isinstance(module, nn.RNNCellBase) else ()


_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

KINDS = (
    Kind("linear", _instances(nn.Linear, "weight")),
    Kind("embedding", _instances((nn.Embedding, nn.EmbeddingBag), "weight"), lookup=True),
    Kind("linear", _conv1d_weights, lambda _, shape: Arrangement.of(shape, transposed=True)),
    Kind("convolution", _instances(CONVOLUTIONS, "weight"), arrange_filter, any_size=True),
    Kind("attention", _instances(nn.MultiheadAttention, *_PROJECTIONS), _arrange_attention),
    Kind("recurrent", _recurrent_weights, lambda _, shape: RecurrentArrangement.of(shape)),
    Kind("experts", _expert_weights, _arrange_experts),
)
# Any other parameter with two or more axes. It is quantized only where `layers` names it.
OTHER = Kind("other", lambda _: ())

_RECURRENT = {
    getattr(nn, name): getattr(bitlathe.nn, name)
    for name in ("RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell")
}
# These have kernels for float weights too. One that the user built stays what it is.
ALSO_FLOAT = tuple(_RECURRENT.values())
# Exactly these classes are swapped. A subclass keeps its code and gets only the weight.
SWAPS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: bitlathe.nn.Linear,
    nn.Embedding: bitlathe.nn.Embedding,
    **{layer: getattr(bitlathe.nn, layer.__name__) for layer in CONVOLUTIONS},
    **_RECURRENT,
}


def weight_kinds(module: nn.Module) -> dict[str, Kind]:
    """The kind of each of the module's own weights, by attribute name."""
    present = [name for name, value in module._parameters.items() if value is not None]
    present += computed_weights(module)
    kinds = {name: kind for kind in reversed(KINDS) for name in kind.weights(module)}
    return {name: kinds.get(name, OTHER) for name in present}
