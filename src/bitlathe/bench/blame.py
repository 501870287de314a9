"""Finding the layers that cause a large loss.

The float model runs with the outputs of some layers replaced by those of their quantized twins.
Rounding errors in different layers are nearly independent, so their KLs or squared errors add up,
and the loss of such a run is those layers' share of the whole. Layers are tried kind by kind,
such as `*.down_proj`, and a kind with a large share is then halved until single layers remain.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from bitlathe.bench.accuracy import Score
from bitlathe.bench.answers import answer
from bitlathe.compat.torch import tree_map_only
from bitlathe.formats.scheme import weight_format
from bitlathe.models.batches import Batch
from bitlathe.models.convert import dequantize
from bitlathe.nn._hooks import quantized_parameters

_LARGE_SHARE = 0.15
_MOST_NAMED = 3


@dataclass(frozen=True)
class Blame:
    remedies: dict[str, str]  # from a layer's name or a pattern, to "int8" or "float"
    share: float  # of the loss that those layers cause
    from_activations: bool  # whether rounding them costs more than rounding the weights
    static: bool


def find_blame(original: Any, quantized: Any, batch: Batch, logits: bool | None) -> Blame | None:
    """None if no layer can be tried alone, or the layers explain nothing."""
    trial = _Trial(original, quantized, batch, logits)
    if trial.expected.values.isnan().any() or not (total := trial.loss(trial.twins)) > 0:
        return None
    kinds = defaultdict(list)
    for name in trial.twins:
        kinds[_kind(name)].append(name)
    losses = {kind: trial.loss(names) for kind, names in kinds.items()}
    enough = min(_LARGE_SHARE * total, max(losses.values()))
    blamed: dict[str, list[str]] = {}
    for kind in sorted(kinds, key=losses.__getitem__, reverse=True):
        if losses[kind] >= enough and len(blamed) < _MOST_NAMED:
            singles = dict(trial.culprits(kinds[kind], losses[kind], enough))
            explained = sum(singles.values()) >= losses[kind] / 2
            blamed |= {name: [name] for name in singles} if explained else {kind: kinds[kind]}
    rest = set(trial.twins).difference(*blamed.values())
    schemes = {
        name: next(iter(quantized_parameters(twin).values()))._qweight.scheme
        for name, twin in trial.twins.items()
    }
    narrow = {name for name, scheme in schemes.items() if weight_format(scheme).number.bits < 8}
    left = trial.loss(rest)
    return Blame(
        {key: "int8" if narrow.issuperset(names) else "float" for key, names in blamed.items()},
        share=1 - left / total if left < total else 0.0,
        from_activations=trial.loss(trial.twins, weights_only=True) < total / 2,
        static=any(scheme.static for scheme in schemes.values()),
    )


def _kind(name: str) -> str:
    """`layers.7.mlp.down_proj` is of the kind `*.down_proj`, and `blocks.2.fc.0` of `*.fc.0`."""
    parts = name.split(".")
    last_word = max((i for i, part in enumerate(parts) if not part.isdigit()), default=0)
    return ".".join(["*", *parts[last_word:]]) if last_word else name


class _Trial:
    """The float model on one batch, with any of its layers quantized."""

    def __init__(self, original: Any, quantized: Any, batch: Batch, logits: bool | None) -> None:
        self._answer = partial(answer, original, batch, logits)
        self._layers = dict(original.named_modules())
        self.expected = self._answer()
        self.twins = {
            name: twin
            for name, twin in quantized.named_modules()
            if quantized_parameters(twin) and self._layers.get(name, twin) is not twin
        }

    def loss(self, names: Iterable[str], *, weights_only: bool = False) -> float:
        score = Score()
        with ExitStack() as stack:
            for name in names:
                hook = partial(_output_of_twin, self.twins[name], weights_only)
                stack.enter_context(
                    self._layers[name].register_forward_hook(hook, with_kwargs=True)
                )
            score.add(self.expected, self._answer())
        return score.losses[0]

    def culprits(self, names: list[str], loss: float, enough: float) -> Iterator[tuple[str, float]]:
        """Of layers that together cause `loss`, each that causes `enough` alone."""
        if loss >= enough and len(names) == 1:
            yield names[0], loss
        elif loss >= enough:
            for half in (names[: len(names) // 2], names[len(names) // 2 :]):
                yield from self.culprits(half, self.loss(half), enough)


def _output_of_twin(
    twin: nn.Module, weights_only: bool, layer: nn.Module, args: Any, kwargs: Any, _: object
) -> Any:
    if weights_only:
        twin = dequantize(copy.deepcopy(twin))
    return _like(layer, twin(*_like(twin, args), **_like(twin, kwargs)))


def _like(layer: nn.Module, values: Any) -> Any:
    """The two models may differ in their float type or their device."""
    weight = next(layer.parameters())
    return tree_map_only(
        Tensor,
        lambda x: x.to(weight.device, weight.dtype) if x.is_floating_point() else x,
        values,
    )
