"""Every recurrent cell, stated once: a step is a few phases, each a product and then a formula.

Formulas follow the rules of `formulas.py`. They name the arrays that they read by their parameters
and return those that they write. Two parameters are no arrays: `x` has the step's input product for
each gate, and `p` the phase's own product, both with their biases. Gates are in torch's order, and
matrices have torch's names: `ih` for the input, `hh` for the state and `hr` for the projection.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from bitlathe.kernels.formulas import FORMULAS, Functions

Arrays = dict[str, Any]

# These have a row for each sequence. All other arrays have one for each token.
CARRIED = ("initial_h", "h", "c", "gated", "update", "dh", "dc")
# These are as wide as the projection, if there is one.
NARROW = ("initial_h", "h", "y", "prior_h", "dh", "dy", "total_dh")
# These hold the gradient of every gate side by side: of the input product, and of the state's.
BY_GATE = ("a", "b")


@dataclass(frozen=True)
class Times:
    """`source` times some gates of a matrix; going backward, times their transpose."""

    source: str
    matrix: str
    gates: range = range(1)


@dataclass(frozen=True)
class Phase:
    formula: Callable[..., Arrays]
    product: Times | None = None
    narrow: bool = False  # it covers the projection's outputs and not the hidden units

    @property
    def reads(self) -> tuple[str, ...]:
        code = self.formula.__code__
        return code.co_varnames[1 : code.co_argcount]


@dataclass(frozen=True, eq=False)
class Cell:
    name: str
    gates: int
    states: tuple[str, ...]
    forward: tuple[Phase, ...]
    backward: tuple[Phase, ...]
    kept: tuple[str, ...]  # what training saves of the forward pass
    # Each matrix's gradient, in runs of rows: (a gradient array, its gates, what it multiplies).
    outer_products: dict[str, tuple[tuple[str, range, str], ...]]
    # Whether `h` stays within +-1, and gates damp the errors in its product.
    bounded_state: bool = True
    is_stacked: bool = False  # whether its input is the `h` of a layer below with the same cell

    @property
    def key(self) -> str:
        """In `CELLS`."""
        return f"{self.name}_stacked" if self.is_stacked else self.name

    @cached_property
    def matrices(self) -> tuple[str, ...]:
        return ("ih", *self.outer_products)

    @cached_property
    def gradients(self) -> tuple[str, ...]:
        """The arrays that the backward pass fills."""
        names = (name for runs in self.outer_products.values() for name, _, _ in runs)
        return tuple(dict.fromkeys(("a", *names)))

    @cached_property
    def between(self) -> tuple[str, ...]:
        """What one forward phase leaves for the next."""
        later = [(phase.product.source, *phase.reads) for phase in self.forward if phase.product]
        names = dict.fromkeys(name for reads in later for name in reads)
        return tuple(name for name in names if name in CARRIED and name not in self.states)

    def __repr__(self) -> str:
        return self.name


def _through_sigmoid(output: Any, gradient: Any) -> Any:
    return output * (1.0 - output) * gradient


def _through_tanh(output: Any, gradient: Any) -> Any:
    return (1.0 - output * output) * gradient


def _hand_back(f: Functions, p: Sequence[Any]) -> Arrays:
    return {"dh": p[0]}


def _add_back(f: Functions, p: Sequence[Any], dh: Any) -> Arrays:
    return {"dh": dh + p[0]}


def _vanilla(activation: str, derivative: str) -> Cell:
    def forward(f: Functions, x: Sequence[Any], p: Sequence[Any], h: Any) -> Arrays:
        new = FORMULAS[activation](f, x[0] + p[0])
        return {"h": new, "n": new, "prior_h": h}

    def backward(f: Functions, dy: Any, dh: Any, n: Any) -> Arrays:
        return {"a": [FORMULAS[derivative](f, n, dy + dh)]}

    return Cell(
        f"rnn_{activation}",
        gates=1,
        states=("h",),
        forward=(Phase(forward, Times("h", "hh")),),
        backward=(Phase(backward), Phase(_hand_back, Times("a", "hh"))),
        kept=("n", "prior_h"),
        outer_products={"hh": (("a", range(1), "prior_h"),)},
        bounded_state=False,
    )


def _lstm_gates(f: Functions, x: Sequence[Any], p: Sequence[Any], c: Any) -> tuple[Any, Arrays]:
    i, forget, o = (f.sigmoid(x[gate] + p[gate]) for gate in (0, 1, 3))
    g = f.tanh(x[2] + p[2])
    new_c = forget * c + i * g
    t = f.tanh(new_c)
    return o * t, {"c": new_c, "i": i, "forget": forget, "g": g, "o": o, "t": t, "prior_c": c}


def _lstm(f: Functions, x: Sequence[Any], p: Sequence[Any], h: Any, c: Any) -> Arrays:
    output, arrays = _lstm_gates(f, x, p, c)
    return {**arrays, "h": output, "prior_h": h}


def _lstm_to_project(f: Functions, x: Sequence[Any], p: Sequence[Any], c: Any) -> Arrays:
    output, arrays = _lstm_gates(f, x, p, c)
    return {**arrays, "gated": output, "every_gated": output}


def _projection(f: Functions, p: Sequence[Any], h: Any) -> Arrays:
    return {"h": p[0], "prior_h": h}


def _lstm_gradients(d: Any, dc: Any, prior_c: Any, *activations: Any) -> Arrays:
    i, forget, g, o, t = activations
    total = dc + _through_tanh(t, d * o)
    a = [
        _through_sigmoid(i, total * g),
        _through_sigmoid(forget, total * prior_c),
        _through_tanh(g, total * i),
        _through_sigmoid(o, d * t),
    ]
    return {"a": a, "dc": total * forget}


def _lstm_backward(
    f: Functions, dy: Any, dh: Any, dc: Any, prior_c: Any, i: Any, forget: Any, g: Any, o: Any,
    t: Any,
) -> Arrays:  # fmt: skip
    return _lstm_gradients(dy + dh, dc, prior_c, i, forget, g, o, t)


def _projection_backward(f: Functions, dy: Any, dh: Any) -> Arrays:
    return {"total_dh": dy + dh}


def _projected_lstm_backward(
    f: Functions, p: Sequence[Any], dc: Any, prior_c: Any, i: Any, forget: Any, g: Any, o: Any,
    t: Any,
) -> Arrays:  # fmt: skip
    return _lstm_gradients(p[0], dc, prior_c, i, forget, g, o, t)


def _gru(f: Functions, x: Sequence[Any], p: Sequence[Any], h: Any) -> Arrays:
    r, u = (f.sigmoid(x[gate] + p[gate]) for gate in (0, 1))
    n = f.tanh(x[2] + r * p[2])
    return {"h": n + u * (h - n), "r": r, "u": u, "n": n, "m": p[2], "prior_h": h}


def _blend_gradients(d: Any, u: Any, n: Any, prior_h: Any) -> tuple[Any, Any]:
    """At the update gate and at the new gate."""
    return _through_sigmoid(u, d * (prior_h - n)), _through_tanh(n, d * (1.0 - u))


def _gru_backward(
    f: Functions, dy: Any, dh: Any, r: Any, u: Any, n: Any, m: Any, prior_h: Any
) -> Arrays:
    d = dy + dh
    at_u, at_n = _blend_gradients(d, u, n, prior_h)
    at_r = _through_sigmoid(r, at_n * m)
    return {"a": [at_r, at_u, at_n], "b": [at_r, at_u, at_n * r], "dh": d * u}


def _gru_reset(f: Functions, x: Sequence[Any], p: Sequence[Any], h: Any) -> Arrays:
    r, u = (f.sigmoid(x[gate] + p[gate]) for gate in (0, 1))
    return {"gated": r * h, "every_gated": r * h, "update": u, "r": r, "u": u, "prior_h": h}


def _gru_blend(f: Functions, x: Sequence[Any], p: Sequence[Any], h: Any, update: Any) -> Arrays:
    n = f.tanh(x[2] + p[0])
    return {"h": n + update * (h - n), "n": n}


def _gru_blend_backward(f: Functions, dy: Any, dh: Any, u: Any, n: Any, prior_h: Any) -> Arrays:
    d = dy + dh
    return {"a": [None, *_blend_gradients(d, u, n, prior_h)], "dh": d * u}


def _gru_reset_backward(f: Functions, p: Sequence[Any], dh: Any, r: Any, prior_h: Any) -> Arrays:
    return {"a": [_through_sigmoid(r, p[0] * prior_h), None, None], "dh": dh + p[0] * r}


_LSTM_KEPT = ("i", "forget", "g", "o", "t", "prior_c", "prior_h")
_CELLS = (
    _vanilla("tanh", "tanh_grad"),
    _vanilla("relu", "switch_gt0"),
    _vanilla("sigmoid", "sigmoid_grad"),
    Cell(
        "lstm",
        gates=4,
        states=("h", "c"),
        forward=(Phase(_lstm, Times("h", "hh", range(4))),),
        backward=(Phase(_lstm_backward), Phase(_hand_back, Times("a", "hh", range(4)))),
        kept=_LSTM_KEPT,
        outer_products={"hh": (("a", range(4), "prior_h"),)},
    ),
    Cell(
        "lstm_projected",
        gates=4,
        states=("h", "c"),
        forward=(
            Phase(_lstm_to_project, Times("h", "hh", range(4))),
            Phase(_projection, Times("gated", "hr"), narrow=True),
        ),
        backward=(
            Phase(_projection_backward, narrow=True),
            Phase(_projected_lstm_backward, Times("total_dh", "hr")),
            Phase(_hand_back, Times("a", "hh", range(4)), narrow=True),
        ),
        kept=(*_LSTM_KEPT, "every_gated"),
        outer_products={
            "hh": (("a", range(4), "prior_h"),),
            "hr": (("total_dh", range(1), "every_gated"),),
        },
        bounded_state=False,
    ),
    Cell(
        "gru",  # linear before reset, as in torch
        gates=3,
        states=("h",),
        forward=(Phase(_gru, Times("h", "hh", range(3))),),
        backward=(Phase(_gru_backward), Phase(_add_back, Times("b", "hh", range(3)))),
        kept=("r", "u", "n", "m", "prior_h"),
        outer_products={"hh": (("b", range(3), "prior_h"),)},
    ),
    Cell(
        "gru_two_part",
        gates=3,
        states=("h",),
        forward=(
            Phase(_gru_reset, Times("h", "hh", range(2))),
            Phase(_gru_blend, Times("gated", "hh", range(2, 3))),
        ),
        backward=(
            Phase(_gru_blend_backward),
            Phase(_gru_reset_backward, Times("a", "hh", range(2, 3))),
            Phase(_add_back, Times("a", "hh", range(2))),
        ),
        kept=("r", "u", "n", "prior_h", "every_gated"),
        outer_products={"hh": (("a", range(2), "prior_h"), ("a", range(2, 3), "every_gated"))},
    ),
)
CELLS = {cell.key: cell for one in _CELLS for cell in (one, replace(one, is_stacked=True))}
