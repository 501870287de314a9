"""Quantizing a model's weights in place, and turning them back to float."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bitlathe.fit.inputs import Inputs
from bitlathe.formats.scheme import Scheme
from bitlathe.models import lost_changes
from bitlathe.models.batches import Batches, as_batches
from bitlathe.models.calibration import Calibrator, calibrated, uncalibrated
from bitlathe.models.kinds import SWAPS
from bitlathe.models.libraries import library_models
from bitlathe.models.pipelines import is_pipeline, quantizable_model, require_model
from bitlathe.models.recipe import BY_REQUEST, Decisions, Layers, Recipe, decide
from bitlathe.models.sites import Site, adapt, find_sites
from bitlathe.models.widths import Goal
from bitlathe.models.wording import trying_to
from bitlathe.nn._hooks import remove_hooks
from bitlathe.nn._weight import QuantizedWeight, quantize_weight

Model = TypeVar("Model", bound=nn.Module)
Progress = Callable[[str, int, int], None]  # the layer just done, its number, and of how many

REASONS = "_bitlathe_reasons"  # on a module: why each of its weights stayed float


def quantize(
    model: Model,
    scheme: Scheme | str = "int8",
    *,
    layers: Layers | None = None,
    calibration: Batches | None = None,
    budget: float | str | None = None,
    max_error: float | None = None,
    progress: Progress | None = None,
) -> Model:
    """Quantize the model's weights in place, and return it. If this fails, nothing has changed.

    A bare layer, such as one `Linear`, is left as it is, and its replacement is returned.
    Of a pipeline, every model but a diffusion autoencoder is quantized.

    Args:
        scheme: For every layer. Under 8 bits, embeddings and the output head get int8 instead.
        layers: Glob patterns on module names, each mapped to a scheme or to None for float.
            The first match wins.
        calibration: Sample batches, each a tensor, a tuple of arguments or a dict of keywords,
            or strings if the model has its own tokenizer. Weights are then rounded to keep the
            layers' outputs close, rather than themselves.
        budget: The most that the weights may take, in bytes or as `"80MB"`. Each weight that
            `layers` does not name gets the scheme at a width of its own, from 2 to 8 bits.
        max_error: Choose widths instead so that no weight's relative error exceeds this.
        progress: Called after each weight with its name, how many are done, and of how many.
    """
    require_model("quantize", model)
    if is_pipeline(model):
        options: Any = {"budget": budget, "max_error": max_error, "progress": progress}
        quantize(
            quantizable_model(model), scheme, layers=layers, calibration=calibration, **options
        )
        return model
    recipe, goal = Recipe.of(scheme, layers), Goal.of(budget, max_error)
    batches = None if calibration is None else as_batches(calibration, model)
    model = detached_if_bare(model)
    decisions = goal.pursue(model, recipe, decide(model, recipe), batches)
    calibrate = uncalibrated if batches is None else partial(calibrated, model, batches)
    carry_out(decisions, progress, calibrate)
    settle(model, recipe)
    return model


def carry_out(
    decisions: Decisions, progress: Progress | None = None, calibrate: Calibrator = uncalibrated
) -> None:
    """Quantize every weight first and put them in place last, so that a failure changes nothing."""
    schemes = {site: choice for site, choice in decisions.items() if isinstance(choice, Scheme)}
    weights: dict[Site, QuantizedWeight] = {}

    def fit(site: Site, scheme: Scheme, inputs: list[Inputs] | None) -> QuantizedWeight:
        weights[site] = quantize_site(site, site.main.value(), scheme, inputs)
        if progress is not None:
            progress(site.main.name, len(weights), len(schemes))
        return weights[site]

    calibrate(schemes, fit)
    warn_if_mostly_float(decisions)  # before any change: a warning can be made an error
    quantized = [(site, weights[site]) for site in schemes]
    lost_changes.warn_of_lost_changes(quantized)

    for site, weight in quantized:
        site.assign(weight)
        lost_changes.forget(site)
    note_reasons(decisions)


def dequantize(model: Model) -> Model:
    """Give every quantized layer a float weight again, in place, and return the model.

    The new weights are trainable. A bare layer is left as it is, and its replacement is returned.
    """
    if is_pipeline(model):
        dequantize(quantizable_model(model))
        return model
    model = detached_if_bare(model)
    for site in find_sites(model):
        weight = site.main.value()
        if isinstance(weight, QuantizedWeight):
            with torch.inference_mode(False):
                site.assign(nn.Parameter(weight.dequantize().contiguous()))
                lost_changes.remember(site)
    for module in model.modules():
        vars(module).pop(REASONS, None)
    attach_within(model, None)
    return model


def quantize_site(
    site: Site, value: Tensor, scheme: Scheme, inputs: list[Inputs] | None = None
) -> QuantizedWeight:
    """Quantize `value` as the weight of `site`. Errors name the layer."""
    with trying_to("quantize", site.main.name):
        if isinstance(value, QuantizedWeight):
            if scheme._is_met_by(value._qweight.scheme):
                return value
            raise ValueError(
                f"it is already quantized as {value._qweight._header.format}; start from the "
                "float model, or call bitlathe.dequantize first and accept a second rounding"
            )
        if value.is_meta:
            raise ValueError("its weight is on the meta device, so it has no values")
        if value.shape != site.arrangement().shape:
            needed = list(site.arrangement().shape)
            raise ValueError(f"size mismatch: its weight is {list(value.shape)}, not {needed}")
        return quantize_weight(value, scheme, site.arrangement(), inputs)


def note_reasons(decisions: Decisions) -> None:
    for site, choice in decisions.items():
        if isinstance(choice, str):
            vars(site.main.module).setdefault(REASONS, {})[site.main.attribute] = choice


def warn_if_mostly_float(decisions: Decisions) -> None:
    left, total = {}, 0
    for site, choice in decisions.items():
        value = site.main.value()
        if choice != BY_REQUEST and not nn.parameter.is_lazy(value):
            total += value.numel()
            if isinstance(choice, str) and not isinstance(value, QuantizedWeight):
                left[site.main.name] = value.numel(), choice
    count = sum(size for size, _ in left.values())
    if 2 * count > total:
        largest = max(left, key=left.__getitem__)
        warnings.warn(
            f"{count / total:.0%} of the model's weights stayed float. The largest is {largest}: "
            f"{left[largest][1]}. bitlathe.report(model) gives every reason.",
            stacklevel=4,
        )
    elif not total and BY_REQUEST not in decisions.values():
        warnings.warn("the model stayed float: it has no weights to quantize", stacklevel=4)


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(parameter, QuantizedWeight) for parameter in model.parameters())


def settle(model: nn.Module, recipe: Recipe) -> None:
    """Tell whatever holds the new weights and needs to know."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and is_quantized(module):
            module.use_nested_tensor = False  # only torch's fused float layer takes those
    attach_within(model, recipe)


def attach_within(model: nn.Module, recipe: Recipe | None) -> None:
    """Tell each library how its models in here are quantized, or that they no longer are."""
    for library, owned in library_models(model):
        if recipe is None or is_quantized(owned):
            library.attach(owned, recipe)


def detached_if_bare(model: Model) -> Model:
    """For a bare layer, a copy with the same weight and hooks that can be changed freely."""
    if type(model) not in (*SWAPS, *SWAPS.values()):
        return model
    layer = copy.copy(model)
    vars(layer).update({k: v.copy() for k, v in vars(model).items() if isinstance(v, dict | set)})
    for name, parameter in model._parameters.items():
        if name != "weight":
            layer._parameters[name] = copy.deepcopy(parameter)
    remove_hooks(layer)  # they are bound to the original
    adapt(layer)
    return layer
