"""Finding a model's weights, and putting others in their place."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from bitlathe.compat.torch import relist_parameters
from bitlathe.fit.priors import NO_PRIOR, Prior, settle_format
from bitlathe.formats.scheme import Scheme, weight_format
from bitlathe.formats.weights import WeightFormat
from bitlathe.models.computed import computed_weights
from bitlathe.models.kinds import ALSO_FLOAT, OTHER, SWAPS, Kind, weight_kinds
from bitlathe.nn._hooks import add_hooks, quantized_parameters, remove_hooks
from bitlathe.nn._weight import Arrangement, QuantizedWeight

_SWAPPED = "_bitlathe_swapped"  # on a module that was torch's before it was quantized


@dataclass(frozen=True)
class Place:
    """One name under which a model holds a weight."""

    path: str  # of the module
    module: nn.Module
    attribute: str
    kind: Kind

    @property
    def key(self) -> str:
        return f"{self.path}.{self.attribute}" if self.path else self.attribute

    @property
    def name(self) -> str:
        """The module's name stands for its `weight`."""
        return self.path if self.path and self.attribute == "weight" else self.key

    @property
    def holders(self) -> list[str]:
        """The paths of the modules around the weight, outermost first."""
        return list(accumulate(self.path.split("."), "{}.{}".format))

    def value(self) -> Tensor:
        parameters = self.module._parameters  # TorchScript's have no `get`
        parameter = parameters[self.attribute] if self.attribute in parameters else None  # noqa: SIM401
        if parameter is None:
            return computed_weights(self.module)[self.attribute].value()
        return parameter

    def state_keys(self, keys: Iterable[str]) -> list[str]:
        """Those of a state dict's keys that hold this weight, or what it is computed from."""
        if self.attribute in self.module._parameters:
            return [self.key]
        prefix = self.key.removesuffix(self.attribute)
        starts = f"{self.key}_", f"{prefix}parametrizations.{self.attribute}."
        return [key for key in keys if key.startswith(starts)]

    def assign(self, weight: Tensor) -> None:
        if self.attribute not in self.module._parameters:
            computed_weights(self.module)[self.attribute].remove()
        self.module._parameters[self.attribute] = weight  # type: ignore[assignment]
        adapt(self.module)


@dataclass(frozen=True)
class Site:
    """One weight with all of its places. Tied weights and shared layers have several."""

    places: tuple[Place, ...]

    @cached_property
    def main(self) -> Place:
        return next((place for place in self.places if place.kind is not OTHER), self.places[0])

    def has_floats(self) -> bool:
        value = self.main.value()
        return not (isinstance(value, QuantizedWeight) or value.is_meta)

    def arrangement(self) -> Arrangement:
        return self.main.kind.arrange(self.main.module, tuple(self.main.value().shape))

    def settled(self, scheme: Scheme) -> tuple[WeightFormat, Prior]:
        """What the scheme will make of this weight. One without values is taken to be ordinary."""
        arrangement, value = self.arrangement(), self.main.value()
        if not self.has_floats():
            return weight_format(scheme, arrangement.stored, arrangement.use), NO_PRIOR
        shape, use = arrangement.stored, arrangement.use
        return settle_format(scheme, shape, lambda: [arrangement.to_stored(value.detach())], use)

    def assign(self, weight: Tensor) -> None:
        for place in self.places:
            place.assign(weight)


def find_sites(model: nn.Module) -> list[Site]:
    """Every weight with two or more axes, in the model's order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"a model must be a torch.nn.Module, not {type(model).__name__}")
    places: dict[object, list[Place]] = {}
    for path, module in _layers(model):
        computed = computed_weights(module)
        ingredients = {name for weight in computed.values() for name in weight.ingredients}
        for attribute, kind in weight_kinds(module).items():
            place = Place(path, module, attribute, kind)
            if attribute not in ingredients and _has_matrices(value := place.value()):
                identity = (id(module), attribute) if attribute in computed else id(value)
                places.setdefault(identity, []).append(place)
    return [Site(tuple(group)) for group in places.values()]


def adapt(module: nn.Module) -> None:
    """Give the module the class and the hooks that suit the weights it holds now."""
    if quantized_parameters(module):
        add_hooks(module)
        if SWAPS.get(type(module)) in ALSO_FLOAT:
            vars(module)[_SWAPPED] = True
        module.__class__ = SWAPS.get(type(module), type(module))
    else:
        remove_hooks(module)
        plain = {ours: theirs for theirs, ours in SWAPS.items()}
        if vars(module).pop(_SWAPPED, type(module) not in ALSO_FLOAT):
            module.__class__ = plain.get(type(module), type(module))
    relist_parameters(module)


def _layers(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """All modules but those inside a parametrization, which are ingredients of a weight."""
    hidden: tuple[str, ...] = ()
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ParametrizationList):
            hidden += (f"{path}.",)
        elif not path.startswith(hidden):
            yield path, module


def _has_matrices(value: Tensor) -> bool:
    return nn.parameter.is_lazy(value) or value.dim() >= 2
