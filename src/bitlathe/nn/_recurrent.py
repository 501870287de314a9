"""torch's recurrent modules on fused kernels, with float weights or quantized ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from bitlathe.compat.torch import hidden_from_dynamo
from bitlathe.formats.names import look_up
from bitlathe.nn._hooks import quantized_parameters
from bitlathe.nn._recurrent_stack import run_layer, run_stack
from bitlathe.ops._operands import is_observed

_VANILLA = {name: f"rnn_{name}" for name in ("tanh", "relu", "sigmoid")}
_STEP_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_NOT_IN_TORCH = ("rnn_sigmoid", "gru_two_part")


class _Recurrent(nn.Module):
    """The parts of a module that depend on its cell. Class attributes suit a converted module."""

    hidden_size: int
    proj_size: int  # of a sequence module

    @property
    def _cell(self) -> str:
        raise NotImplementedError

    def _initial_states(self, hx: Any, input: Tensor, *leading: int) -> list[Tensor]:
        """`hx` as a checked list, or zeros."""
        cell = self._cell
        shapes = [(*leading, self.proj_size if cell == "lstm_projected" else self.hidden_size)]
        if is_pair := cell.startswith("lstm"):
            shapes.append((*leading, self.hidden_size))
        if hx is None:
            return [input.new_zeros(*shape) for shape in shapes]  # loose sizes parse faster
        states = list(hx) if is_pair and isinstance(hx, (tuple, list)) else [hx]
        if len(states) != len(shapes) or not all(isinstance(each, Tensor) for each in states):
            wanted = "a pair of tensors (h, c)" if is_pair else "one tensor"
            raise TypeError(f"the state of {type(self).__name__} must be {wanted}")
        for name, state, shape in zip(("hidden", "cell"), states, shapes, strict=False):
            if state.shape != shape:
                raise _ShapeError(
                    f"the {name} state has shape {list(state.shape)}; expected size {list(shape)}"
                )
        return states

    def _named(self, names: Sequence[str]) -> list[Any]:
        own = self._parameters  # an attribute of a module takes a microsecond to find
        return [own[name] if name in own else getattr(self, name) for name in names]

    def _check_input(self, input: Tensor, axes: tuple[int, ...]) -> None:
        if not isinstance(input, Tensor):
            raise TypeError(f"the input must be a tensor, not {type(input).__name__}")
        if input.dim() not in axes or input.shape[-1] != self.input_size:
            raise _ShapeError(
                f"the input has shape {list(input.shape)}; it must have "
                f"{' or '.join(map(str, axes))} axes, and end in the input_size {self.input_size}"
            )

    def _suits_torch(self, input: Tensor) -> bool:
        """With float weights, torch's own code serves other devices, complex numbers and ONNX."""
        if input.is_cpu and not input.is_complex() and not _is_exported_to_onnx():
            return False
        return self._cell not in _NOT_IN_TORCH and not quantized_parameters(self)

    def extra_repr(self) -> str:
        formats = (str(w._qweight._header.format) for w in quantized_parameters(self).values())
        return ", ".join([super().extra_repr(), *dict.fromkeys(formats)])


def _is_exported_to_onnx() -> bool:
    return not is_dynamo_compiling() and is_observed() and torch.onnx.is_in_onnx_export()


class _ShapeError(RuntimeError, ValueError):
    """torch's recurrent modules raise either for a wrong shape, so callers may catch either."""


class _Stack(_Recurrent, nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        packed = input if isinstance(input, PackedSequence) else None
        data = input if packed is None else packed.data
        self._check_input(data, (2, 3) if packed is None else (2,))
        if self._suits_torch(data):
            return super().forward(input, hx)  # type: ignore[no-any-return]
        count = self.num_layers * (1 + self.bidirectional)
        unbatched = packed is None and data.dim() == 2
        if packed is not None:
            order = packed.sorted_indices  # a tracer can read its length, but not a count
            batch = _first_count(packed.batch_sizes) if order is None else order.shape[0]
            states = _reordered(self._initial_states(hx, data, count, batch), order)
        elif unbatched:
            states = [state.unsqueeze(1) for state in self._initial_states(hx, data, count)]
        else:
            states = self._initial_states(hx, data, count, data.shape[not self.batch_first])
        output, *states = run_stack(
            self._cell,
            data.unsqueeze(1) if unbatched else data,
            None if packed is None else packed.batch_sizes,
            states,
            self._named(
                _stack_parameters(self.num_layers, self.bidirectional, self.bias, self.proj_size)
            ),
            layers=self.num_layers,
            dropout=self.dropout if self.training else 0.0,
            bidirectional=self.bidirectional,
            batch_first=self.batch_first and not unbatched,
        )
        if packed is not None:
            states = _reordered(states, packed.unsorted_indices)
            return PackedSequence(output, *packed[1:]), _as_torch_state(states)
        if unbatched:
            output, *states = (each.squeeze(1) for each in (output, *states))
        return output, _as_torch_state(states)

    def flatten_parameters(self) -> None:
        if not quantized_parameters(self):
            super().flatten_parameters()


class _Step(_Recurrent, nn.RNNCellBase):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, (1, 2))
        if self._suits_torch(input):
            return super().forward(input, hx)
        states = self._initial_states(hx, input, *input.shape[:-1])
        parameters = self._named(_STEP_PARAMETERS[: 4 if self.bias else 2])
        if input.dim() == 2:
            return _as_torch_state(run_layer(self._cell, input, states, parameters)[1:])
        _, *states = run_layer(self._cell, input[None], [s[None] for s in states], parameters)
        return _as_torch_state([state[0] for state in states])


def _stack_parameters(layers: int, bidirectional: bool, bias: bool, projected: int) -> list[str]:
    """Their names, in the order of `all_weights`."""
    kinds = _STEP_PARAMETERS[: 4 if bias else 2] + (("weight_hr",) if projected else ())
    directions = ("", "_reverse") if bidirectional else ("",)
    return [f"{kind}_l{n}{way}" for n in range(layers) for way in directions for kind in kinds]


@hidden_from_dynamo
def _first_count(batch_sizes: Tensor) -> int:
    """Dynamo would break its graph here anyway, and log a page about that."""
    return int(batch_sizes[0])


def _reordered(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
    return states if order is None else [state.index_select(1, order) for state in states]


def _as_torch_state(states: Sequence[Tensor]) -> Any:
    return tuple(states) if len(states) > 1 else states[0]


class _Vanilla(_Recurrent):
    nonlinearity: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`nonlinearity` is the fourth argument in both of torch's constructors."""
        name = args[3] if len(args) > 3 else kwargs.pop("nonlinearity", "tanh")
        look_up("nonlinearity", name, _VANILLA)
        known = "tanh" if name == "sigmoid" else name
        if len(args) > 3:
            super().__init__(*args[:3], known, *args[4:], **kwargs)
        else:
            super().__init__(*args, nonlinearity=known, **kwargs)
        self.nonlinearity = name

    @property
    def _cell(self) -> str:
        return look_up("nonlinearity", self.nonlinearity, _VANILLA)


class _LongShortTerm(_Recurrent):
    @property
    def _cell(self) -> str:
        return "lstm_projected" if vars(self).get("proj_size") else "lstm"


class _Gated(_Recurrent):
    linear_before_reset = True

    def __init__(self, *args: Any, linear_before_reset: bool = True, **kwargs: Any) -> None:
        if linear_before_reset not in (True, False):
            raise ValueError(
                f"linear_before_reset must be True or False, not {linear_before_reset!r}"
            )
        super().__init__(*args, **kwargs)
        self.linear_before_reset = bool(linear_before_reset)

    @property
    def _cell(self) -> str:
        return "gru" if self.linear_before_reset else "gru_two_part"

    def extra_repr(self) -> str:
        return super().extra_repr() + ", linear_before_reset=False" * (not self.linear_before_reset)


class RNN(_Vanilla, _Stack, nn.RNN):
    """`torch.nn.RNN` on fused kernels. `nonlinearity` may also be `"sigmoid"`."""


class LSTM(_LongShortTerm, _Stack, nn.LSTM):
    """`torch.nn.LSTM` on fused kernels."""


class GRU(_Gated, _Stack, nn.GRU):
    """`torch.nn.GRU` on fused kernels.

    With `linear_before_reset=False`, the reset gate scales the state before its product with the
    new gate's weights, as in ONNX by default. The parameters keep torch's names and gate order.
    """


class RNNCell(_Vanilla, _Step, nn.RNNCell):
    """One step of `RNN`, with the arguments of `torch.nn.RNNCell`."""


class LSTMCell(_LongShortTerm, _Step, nn.LSTMCell):
    """One step of `LSTM`, with the arguments of `torch.nn.LSTMCell`."""


class GRUCell(_Gated, _Step, nn.GRUCell):
    """One step of `GRU`, with the arguments of `torch.nn.GRUCell` and `linear_before_reset`."""
