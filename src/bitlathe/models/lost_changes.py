"""Noticing that a weight was dequantized, changed a little, and is now rounded back again.

Keeping the old weight would cost its memory. So `dequantize` keeps a *sketch*: the weight times
one random vector. Two sketches differ by about as much as their weights do, in any row.
"""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from bitlathe.models.sites import Site
from bitlathe.models.wording import first_and_more
from bitlathe.nn._weight import QuantizedWeight

_SKETCHES = "_bitlathe_sketches"  # on a module: for each dequantized weight, its sketch and type
_SUMMING_NOISE = 1e-5  # relative; the order of a float32 sum may change with the threads
_SKETCHED_AT_ONCE = 1 << 22  # weights


def remember(site: Site) -> None:
    """Call it on a weight that has just been dequantized."""
    weight = site.main.value()
    if not weight.is_meta:
        sketches = vars(site.main.module).setdefault(_SKETCHES, {})
        sketches[site.main.attribute] = _sketch(weight), weight.dtype


def warn_of_lost_changes(weights: Iterable[tuple[Site, QuantizedWeight]]) -> None:
    """Each site still has its float weight, and comes with what will replace that."""
    if lost := [site.main.name for site, quantized in weights if _loses_change(site, quantized)]:
        warnings.warn(
            f"{first_and_more(lost)} changed by less than a quantization step since being "
            "dequantized, so most of that change will be lost in rounding. To keep what an adapter "
            "learnt, call bitlathe.merge_adapters on the quantized model instead",
            stacklevel=4,
        )


def forget(site: Site) -> None:
    vars(site.main.module).get(_SKETCHES, {}).pop(site.main.attribute, None)


def _loses_change(site: Site, quantized: QuantizedWeight) -> bool:
    before, dtype = vars(site.main.module).get(_SKETCHES, {}).get(site.main.attribute, (None, None))
    weight = site.main.value()
    if before is None or len(before) != len(weight):
        return False
    now = _sketch(weight)
    change, rounding = (now - before).norm(), (_sketch(quantized.dequantize()) - now).norm()
    noise = _SUMMING_NOISE if dtype == weight.dtype else torch.finfo(weight.dtype).eps / 2
    # Rounding errs by about 0.3 steps, so this holds for a change of up to about one.
    return bool(max(noise, _SUMMING_NOISE) * now.norm() < change < 3 * rounding)


def _sketch(weight: Tensor) -> Tensor:
    rows = weight.detach().flatten(1)
    seeded = torch.Generator("cpu").manual_seed(0)
    vector = torch.randn(rows.shape[1], generator=seeded, dtype=torch.float32, device="cpu")
    parts = rows.split(max(1, _SKETCHED_AT_ONCE // rows.shape[1]))
    return torch.cat([(part.float() * vector.to(part.device)).sum(1).cpu() for part in parts])
