"""From a float weight to codes: rotate, take out the low-rank part, and round what is left."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bitlathe.fit.bounded import bounded_codes, widened_scaling
from bitlathe.fit.codebook import learn_ramps, scaler_for
from bitlathe.fit.columns import (
    column_energies,
    column_scales,
    guessed_importance,
    is_worth_guessing,
)
from bitlathe.fit.feedback import codes_with_feedback
from bitlathe.fit.groups import fit_scaling, nearest_codes, rows_at_once
from bitlathe.fit.inputs import Inputs
from bitlathe.fit.low_rank import strongest_directions
from bitlathe.fit.priors import NO_PRIOR, Prior, codes_for_smooth_images, kept_as_factors
from bitlathe.fit.scales import Scaler
from bitlathe.fit.subscales import as_subscales
from bitlathe.fit.tuning import tuned_scaling
from bitlathe.formats.weights import Coded, WeightFormat


def is_fitted_whole(format: WeightFormat, shape: tuple[int, ...]) -> bool:
    """Whether, even uncalibrated, a matrix's fit looks at all of its rows and at no others.

    Other matrices are fitted as one: a stack may hold thousands.
    """
    *stack, rows, columns = shape
    # Beside the column scales of plain int8 every extra comes from the prior, which has seen all
    # rows already. But each matrix of a stack needs its own copy of them.
    needs_no_fit = format.column_scales and not stack
    has_own_extras = bool(format.extras(rows, columns)) and not needs_no_fit
    return has_own_extras or is_worth_guessing(format, rows)


def fit_weight(
    weight: Tensor,
    format: WeightFormat,
    inputs: Sequence[Inputs] | None = None,
    *,
    one_scale: bool = False,
    prior: Prior = NO_PRIOR,
) -> Coded:
    """Quantize `[*stack, rows, columns]`. Calibration gives `inputs`, one for each matrix.

    With `one_scale`, all rows share a scale.
    """
    *stack, rows, columns = weight.shape
    weight = weight.detach()
    if not torch.stack(weight.aminmax()).float().isfinite().all():
        raise ValueError("the weight holds NaN or infinity")
    if format.static and inputs is None:
        raise ValueError(
            "a static scheme needs calibration batches: pass calibration= to bitlathe.quantize"
        )
    guesses = inputs is None and is_worth_guessing(format, rows)
    apart = inputs is not None or is_fitted_whole(format, weight.shape)
    matrices = weight.reshape(-1, rows, columns) if apart else weight.reshape(1, -1, columns)
    seen = inputs or [Inputs(None)] * len(matrices)
    with torch.autocast(weight.device.type, enabled=False):
        fits = [
            _fit_matrix(*pair, format, prior, one_scale, guesses)
            for pair in zip(matrices, seen, strict=True)
        ]

    extras = {name: torch.stack([fit.extras[name] for fit in fits]) for name in fits[0].extras}
    if format.static:  # one range for the stack: calibration may never have reached some experts
        extremes = min(own.low for own in seen), max(own.high for own in seen)
        extras["input_range"] = weight.new_tensor([extremes] * len(fits), dtype=torch.float32)
    return Coded(
        format,
        torch.cat([fit.codes for fit in fits]).reshape(weight.shape),
        torch.cat([fit.scaling for fit in fits]).reshape(*stack, rows, -1, format.parts),
        {name: extra.reshape(*stack, *extra.shape[1:]) for name, extra in extras.items()},
    )


def _fit_matrix(
    matrix: Tensor,
    inputs: Inputs,
    format: WeightFormat,
    prior: Prior,
    one_scale: bool,
    guesses: bool,
) -> Coded:
    importance, moments = inputs.importance(), inputs.damped_moments()
    scaler = Scaler(format, format.grid)
    extras: dict[str, Tensor] = {}
    if prior.column_scales is not None:
        extras["column_scales"] = prior.column_scales
    matrix = _rotated(matrix, format, prior)
    if moments is not None:
        matrix = inputs.corrected(matrix, moments)
    needs_scales = format.column_scales and prior.column_scales is None
    if guesses or needs_scales:
        energies = column_energies(matrix)
        importance = guessed_importance(energies, len(matrix)) if guesses else importance
    if needs_scales:
        extras["column_scales"] = column_scales(energies)
        matrix = matrix / (scales := extras["column_scales"].float())
        if moments is not None:
            importance = moments.mul_(scales).mul_(scales[:, None]).diagonal()
    if format.rank:
        if prior.kept is None:
            factors = strongest_directions(matrix.float(), format.rank, importance)
        else:
            kept = _rotated(prior.kept, format, prior)
            factors = kept_as_factors(matrix, kept, format.factor_dtype)
        up, down = (factor.to(format.factor_dtype) for factor in factors)
        matrix = matrix.float().addmm(up.float().T, down.float(), alpha=-1)
        extras |= {"up": up, "down": down}
    if format.is_refined and not torch.stack(matrix.aminmax()).isfinite().all():
        raise ValueError("the weight is too large to rotate or factor in float32")
    if format.codebook:
        extras["ramps"] = learn_ramps(matrix, format, importance, one_scale=one_scale)
        scaler = scaler_for(format, extras["ramps"])

    stored = _stored_scaling(matrix, scaler, importance, one_scale)
    scaling = format.group_scaling(stored)[:, : -(-matrix.shape[1] // (format.group or 2**31))]
    if moments is not None:
        codes = codes_with_feedback(matrix, scaler, scaling, moments)
        if format.number.bits < 8 and not (one_scale or format.codebook):
            stored = tuned_scaling(matrix, Coded(format, codes, stored), moments)
    elif prior.taps:
        codes = codes_for_smooth_images(matrix, scaler, scaling, prior.taps)
    else:
        codes = nearest_codes(matrix, scaler, scaling)
    codes = bounded_codes(codes, format.grid) if format.bounded else codes
    return Coded(format, codes, stored, extras)


def _stored_scaling(
    matrix: Tensor, scaler: Scaler, importance: Tensor | None, one_scale: bool
) -> Tensor:
    format = scaler.format
    if format.scale_block:
        exact = replace(scaler, format=replace(format, scale_block=None, scale_dtype=torch.float32))
        scaling = fit_scaling(matrix, exact, importance)
        return as_subscales(matrix, scaler, scaling, format.scale_block, importance)
    scaling = fit_scaling(matrix, scaler, importance, one_scale=one_scale)
    return widened_scaling(matrix, scaling, one_scale=one_scale) if format.bounded else scaling


def _rotated(matrix: Tensor, format: WeightFormat, prior: Prior) -> Tensor:
    """Divided by any column scales and then rotated, a few rows at a time to stay in cache."""
    if format.rotation is None and prior.column_scales is None:
        return matrix
    out, rows = matrix.new_empty(matrix.shape, dtype=torch.float32), rows_at_once(matrix.shape[1])
    for part, own in zip(matrix.split(rows), out.split(rows), strict=True):
        part = part.float() if prior.column_scales is None else part.float() / prior.column_scales
        own.copy_(format.rotation.apply(part) if format.rotation else part)
    return out
