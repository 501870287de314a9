"""Noticing that a model has changed, in far less time than it takes to look through it."""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from bitlathe.compat.collector import collecting_rarely
from bitlathe.compat.torch import dict_version, layout_check
from bitlathe.graph.adapters import UNTRACED, StandIns
from bitlathe.graph.specs import Flattener, ForeignError, defaults_in, functions_in
from bitlathe.nn._weight import QuantizedWeight

_END = (object(),)
_metadata = attrgetter("dtype", "shape", "is_cpu")


class Snapshot:
    """A model's spec and weights. Snapshots of one `kind` can share their plans."""

    @collecting_rarely()
    def __init__(self, model: nn.Module, registries: list[dict[str, Any]]) -> None:
        self._stand_ins = StandIns()
        flattener = Flattener(stand_in=self._stand_ins)
        self.objection: str | None = None  # to tracing it directly
        try:
            self.spec = flattener.spec_of(model)
        except ForeignError as error:
            self.objection, self.spec = str(error), ()
        self.weights = flattener.leaves
        packed = [x for x in self.weights if isinstance(x, QuantizedWeight)]
        self._plain = [x for x in self.weights if not isinstance(x, QuantizedWeight)]
        self._modules = [x for x in flattener.holders if isinstance(x, nn.Module)]
        self._modules += self._stand_ins.layers
        self.classes: list[Any] = list(dict.fromkeys(map(type, self._modules)))
        homes = dict.fromkeys([nn.functional, *(sys.modules[x.__module__] for x in self.classes)])
        owners = [*self.classes, *homes]
        try:
            functions = tuple(map(functions_in, [*map(vars, owners), *registries]))
        except ForeignError as error:
            self.objection, functions = str(error), ()
        holders = [*flattener.holders, *self._stand_ins.wrappers, *packed, *owners, *registries]
        self._contents = _Contents(holders, self._stand_ins.layers)
        self._layouts, self._code = self._layouts_now(), self._code_now()
        self._look_the_same = layout_check(*self._plain)
        formats = tuple(
            (x.__tensor_flatten__()[1], x._packed.is_cpu)
            if isinstance(x, QuantizedWeight)
            else None
            for x in self.weights
        )
        defaults = tuple(map(defaults_in, self.classes))
        self.kind: Hashable = self.spec, self._layouts, self._code, formats, functions, defaults

    def is_current(self) -> bool:
        """Whether nothing has changed but, perhaps, the values within weights.

        The scales of adapters are among those, and it brings them up to date.
        """
        if not (self._contents.are_unchanged() and self._code_now() == self._code):
            return False
        if not self._look_the_same(*self._plain):  # it is quicker, but also minds torch's modes
            if self._layouts_now() != self._layouts:
                return False
            self._look_the_same = layout_check(*self._plain)
        self._stand_ins.update_scales()
        return True

    def _layouts_now(self) -> tuple[Any, ...]:
        """Assigning to a tensor's `data` changes these, and no attribute."""
        return *map(_metadata, self._plain), *map(Tensor.stride, self._plain)

    def _code_now(self) -> tuple[Any, ...]:
        return *map(type, self._modules.copy()), *(each.forward for each in self.classes)


class _Contents:
    """What some objects, dictionaries, lists and sets hold.

    A model's arithmetic leaves all these out of cache, so the usual check touches few of them. It
    copies each list before going through it, since the misses of so tight a loop overlap.
    """

    def __init__(self, holders: Sequence[Any], adapted: Sequence[nn.Module]) -> None:
        """In the `adapted` layers, the attributes that switch adapters do not count."""
        self._adapted = list(map(vars, adapted))
        containers = [x for x in holders if isinstance(x, dict | list | set)]
        containers += [vars(x) for x in holders if type(x) not in (dict, OrderedDict, list, set)]
        self._empty = [x for x in containers if not x]
        self._dicts = [x for x in containers if x and isinstance(x, dict)]
        others = (x for x in containers if x and not isinstance(x, dict))
        self._others = [x.values() if isinstance(x, Mapping) else x for x in others]  # of a class
        self._versions = self._versions_now()
        self._in_dicts, self._in_others = list(self._values()), list(chain(*self._others, _END))

    def are_unchanged(self) -> bool:
        if any(self._empty.copy()) or not all(
            map(is_, chain(*self._others, _END), self._in_others)
        ):
            return False
        versions = self._versions_now()
        # Libraries set an attribute and then put it back.
        if versions != self._versions and not all(map(is_, self._values(), self._in_dicts)):
            return False
        self._versions = versions
        return True

    def _versions_now(self) -> list[Any]:
        return list(map(dict_version, self._dicts + self._adapted))

    def _values(self) -> Iterator[Any]:
        traced = (x for each in self._adapted for name, x in each.items() if name not in UNTRACED)
        return chain(*(x.values() for x in self._dicts), traced, _END)
