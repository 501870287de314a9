"""A model's checkpoint as tensors that are quantized only while they are being written."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from bitlathe.fit.groups import rows_at_once
from bitlathe.fit.priors import Prior, settle_format
from bitlathe.fit.weights import fit_weight, is_fitted_whole
from bitlathe.formats.canonical import Header, serialize_in_parts, serialized_size
from bitlathe.formats.panels import Panels
from bitlathe.formats.scheme import Scheme, weight_format
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.deferred import BLOCK, blocks, read, sliceable
from bitlathe.models.checkpoints.saving import Extra, save
from bitlathe.models.checkpoints.tensor_files import Pending, stored_in
from bitlathe.models.convert import note_reasons, settle, warn_if_mostly_float
from bitlathe.models.recipe import Recipe, decide
from bitlathe.models.wording import trying_to
from bitlathe.nn._weight import Arrangement, QuantizedWeight, as_parameter
from bitlathe.ops._qweight import QWeight


def quantize_later(model: nn.Module, recipe: Recipe) -> dict[str, Pending]:
    """The state that `quantize` would give the model, which is left with empty stand-ins."""
    decisions = decide(model, recipe)
    warn_if_mostly_float(decisions)
    quantized: dict[int, Pending] = {}
    for site, scheme in decisions.items():
        if isinstance(scheme, Scheme):
            value, arrangement = site.main.value(), site.arrangement()
            header, prior = _settled(value, arrangement, scheme)
            site.assign(stand_in := _stand_in(header, arrangement))
            chunks = partial(_quantized_chunks, site.main.name, value, arrangement, header, prior)
            quantized[id(stand_in)] = Pending(torch.uint8, (serialized_size(header),), chunks)
    note_reasons(decisions)
    settle(model, recipe)
    return {
        key: quantized.get(id(value))
        or Pending(value.dtype, tuple(value.shape), partial(blocks, value))
        for key, value in model.state_dict(keep_vars=True).items()
    }


def save_all_but_weights(
    model: nn.Module, folder: Path, extras: Iterable[Extra]
) -> tuple[str, dict[str, str]]:
    """Save all but the weights. Returns their file's name, and the key behind each stored name.

    The model's library has its own rules on what to store and under which of its tied names, so
    it is given a number in place of each tensor, and the numbers are read back.
    """
    state = model.state_dict(keep_vars=True)
    keys = list(state)
    numbers = {id(value): torch.tensor([index]) for index, value in enumerate(state.values())}
    vars(model)["state_dict"] = lambda **_: {key: numbers[id(state[key])] for key in keys}
    try:
        save(model, folder, extras=extras)
    finally:
        del vars(model)["state_dict"]
    (file,) = folders.weight_files(folder)
    found = sorted((int(stored.mapped()), name) for name, stored in stored_in(file).items())
    file.unlink()
    return file.name, {name: keys[index] for index, name in found}


def _settled(value: Tensor, arrangement: Arrangement, scheme: Scheme) -> tuple[Header, Prior]:
    """Plain int8 reads the weight once for this, since its size depends on its values."""
    plain = Header(arrangement.stored, value.dtype, scheme, weight_format(scheme))
    blocks = partial(_parts, value, arrangement, plain)
    format, prior = settle_format(scheme, plain.shape, blocks, arrangement.use)
    return replace(plain, format=format), prior


def _stand_in(header: Header, arrangement: Arrangement) -> QuantizedWeight:
    size = Panels(header.format, header.shape).nbytes
    buffer = torch.empty(size, dtype=torch.uint8, device="meta")
    return as_parameter(QuantizedWeight(QWeight(header, buffer), arrangement))


def _quantized_chunks(
    name: str, value: Tensor, arrangement: Arrangement, header: Header, prior: Prior
) -> Iterator[Tensor]:
    one_scale = header.scheme.group_size == "tensor"
    with trying_to("quantize", name):
        parts = (
            [arrangement.to_stored(read(value))]
            if one_scale
            else _parts(value, arrangement, header)
        )
        fits = (fit_weight(part, header.format, one_scale=one_scale, prior=prior) for part in parts)
        yield from serialize_in_parts(header, fits)


def _parts(value: Tensor, arrangement: Arrangement, header: Header) -> Iterator[Tensor]:
    """The weight in the smallest pieces whose fits do not depend on one another."""
    format, (*stack, rows, columns) = header.format, header.shape
    divisible = value.numel() > BLOCK and arrangement.axes[0] == 0
    by_matrix = is_fitted_whole(format, header.shape)
    # A block may span the matrices of a stack, and so have more rows than any of them.
    by_rows = not by_matrix and not is_fitted_whole(format, (math.prod(stack) * rows, columns))
    if divisible and by_rows:
        yield from _row_blocks(sliceable(value), arrangement)
    elif divisible and by_matrix and stack[:1] == [len(value)]:
        value = sliceable(value)
        one = replace(arrangement, shape=(1, *value.shape[1:]), stored=(1, *header.shape[1:]))
        yield from (one.to_stored(read(value, slice(i, i + 1))) for i in range(len(value)))
    else:
        yield arrangement.to_stored(read(value))


def _row_blocks(value: Tensor, arrangement: Arrangement) -> Iterator[Tensor]:
    """The stored rows, cut only where the fit cuts them too, so that it gives the same bits."""
    columns = arrangement.stored[-1]
    rows_each = math.prod(value.shape[1:]) // columns  # of an entry of the first axis
    step = rows_at_once(columns) * -(-max(BLOCK // columns, rows_each) // rows_at_once(columns))
    for start in range(0, len(value) * rows_each, step):
        first, skipped = divmod(start, rows_each)
        entries = read(value, slice(first, -(-(start + step) // rows_each)))
        part = replace(arrangement, shape=tuple(entries.shape), stored=(-1, columns))
        yield part.to_stored(entries)[skipped : skipped + step]
