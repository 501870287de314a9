"""Noticing that a model has changed, in less time than it takes to look through it."""

from collections.abc import Collection, Hashable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from bitlathe.graph.outlines import ForeignError, Outline
from bitlathe.nn._weight import QuantizedWeight

_END = (object(),)
_metadata = attrgetter("dtype", "shape", "is_cpu")


class Snapshot:
    """A model's form and weights. Snapshots with equal `kind`s can share their plans."""

    def __init__(self, model: nn.Module) -> None:
        outline = Outline()
        self.objection: str | None = None
        try:
            outline.form_of((_global_forward_hooks, _global_forward_pre_hooks))
            self.form = outline.form_of(model)
        except ForeignError as error:
            self.objection, self.form = str(error), ()
        self.weights = outline.leaves
        modules = [x for x in outline.holders if isinstance(x, nn.Module)]
        if any(module.training for module in model.modules()):
            self.objection = "it is in training mode"  # where Python draws random numbers
        classes: dict[Any, None] = dict.fromkeys(map(type, modules))
        packed = [x for x in self.weights if isinstance(x, QuantizedWeight)]
        self._plain = [x for x in self.weights if not isinstance(x, QuantizedWeight)]
        self._views: list[Collection[Any]] = outline.contents()
        self._views += [vars(x).values() for x in (*packed, *classes)]
        self._views.append(_END)
        self._held, self._layouts = list(chain.from_iterable(self._views)), self._layouts_now()
        self._modules, self._classes = modules, list(map(type, modules))
        formats = tuple(x.__tensor_flatten__()[1] + (x._packed.is_cpu,) for x in packed)
        is_packed = tuple(isinstance(x, QuantizedWeight) for x in self.weights)
        code = tuple(kind.forward for kind in classes)
        self.kind: Hashable = self.form, self._layouts, formats, is_packed, code

    def is_current(self) -> bool:
        """Every attribute is still the same object. The values within weights may have changed."""
        return (
            all(map(is_, chain.from_iterable(self._views), self._held))
            and self._layouts_now() == self._layouts
            and list(map(type, self._modules)) == self._classes
        )

    def _layouts_now(self) -> tuple[Any, ...]:
        """Assigning to a tensor's `data` can change all of this."""
        return *map(_metadata, self._plain), *map(Tensor.stride, self._plain)
