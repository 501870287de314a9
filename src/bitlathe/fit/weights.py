"""From a float weight to codes: rotate, take out the low-rank part, and round what is left."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitlathe.fit.bounded import bounded_codes, widened_scaling
from bitlathe.fit.codebook import learn_ramps, scaler_for
from bitlathe.fit.feedback import codes_with_feedback
from bitlathe.fit.groups import fit_scaling, nearest_codes
from bitlathe.fit.importance import guessed_importance, is_worth_guessing
from bitlathe.fit.inputs import Inputs
from bitlathe.fit.low_rank import strongest_directions
from bitlathe.fit.scales import Scaler
from bitlathe.formats.weights import Coded, WeightFormat


def is_fitted_whole(format: WeightFormat, rows: int, columns: int) -> bool:
    """Whether, even uncalibrated, a matrix's fit looks at all of its rows and at no others.

    Other matrices are fitted as one: a stack may hold thousands.
    """
    return bool(format.extras(rows, columns)) or is_worth_guessing(format, rows)


def fit_weight(
    weight: Tensor,
    format: WeightFormat,
    inputs: Sequence[Inputs] | None = None,
    *,
    one_scale: bool = False,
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
    apart = inputs is not None or is_fitted_whole(format, rows, columns)
    matrices = weight.reshape(-1, rows, columns) if apart else weight.reshape(1, -1, columns)
    seen = inputs or [Inputs(None)] * len(matrices)
    with torch.autocast(weight.device.type, enabled=False):
        fits = [
            _fit_matrix(*pair, format, one_scale, guesses)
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
    matrix: Tensor, inputs: Inputs, format: WeightFormat, one_scale: bool, guesses: bool
) -> Coded:
    importance = guessed_importance(matrix) if guesses else inputs.importance()
    moments = inputs.damped_moments()
    scaler = Scaler(format, format.grid)
    extras: dict[str, Tensor] = {}
    if format.rotation:
        matrix = format.rotation.apply(matrix.float())
    if format.rank:
        factors = strongest_directions(matrix.float(), format.rank, importance)
        up, down = (factor.to(format.factor_dtype) for factor in factors)
        matrix = matrix.float().addmm(up.float().T, down.float(), alpha=-1)
        extras |= {"up": up, "down": down}
    if (format.rotation or format.rank) and not matrix.isfinite().all():
        raise ValueError("the weight is too large to rotate or factor in float32")
    if format.codebook:
        extras["ramps"] = learn_ramps(matrix, format, importance, one_scale=one_scale)
        scaler = scaler_for(format, extras["ramps"])

    scaling = fit_scaling(matrix, scaler, importance, one_scale=one_scale)
    if format.bounded:
        scaling = widened_scaling(matrix, scaling, one_scale=one_scale)
    if moments is None:
        codes = nearest_codes(matrix, scaler, scaling)
    else:
        codes = codes_with_feedback(matrix, scaler, scaling, moments)
    codes = bounded_codes(codes, format.grid) if format.bounded else codes
    return Coded(format, codes, scaling, extras)
