"""A small writer of SDNQ checkpoints, from the description of their format."""

import json

import torch
from safetensors.torch import save_file

from bitlathe.formats.catalog import number_named
from bitlathe.formats.numbers import Integer
from bitlathe.integrations.sdnq.packing import fields, is_native


def packed(codes, number):
    if is_native(number) and isinstance(number, Integer):
        return (codes.int() - number.zero_code).to(getattr(torch, number.name))
    if is_native(number):
        return number.decode(codes).to(getattr(torch, number.name))
    layout = list(fields(number.bits))
    blocks = codes.reshape(-1, max(field.value for field in layout) + 1).int()
    words = blocks.new_zeros(len(blocks), max(field.word for field in layout) + 1)
    for value, low, word, start, width in layout:
        words[:, word] |= (blocks[:, value] >> low & (1 << width) - 1) << start
    return words.to(torch.uint8 if number.bits <= 8 else torch.int16).squeeze(1)


def random_layer(shape, name, groups=1, *, codebook=False):
    """SDNQ's tensors for a Linear, Embedding or Conv weight, and the floats that they stand for."""
    number = number_named(name)
    outputs, inputs, *taps = shape
    middle = (groups, inputs // groups) if groups > 1 else (inputs,)
    levels = torch.from_numpy(number.ladder)
    levels = levels[torch.randint(len(levels), (outputs, *middle, *taps))]
    codes = number.encode(levels)
    scale = torch.rand(outputs, *middle[:-1], 1 << number.bits if codebook else 1, *taps)
    scale /= 1 if codebook else 10 * number.high
    tensors = {"weight": packed(codes, number), "scale": scale}
    floats = scale.gather(len(middle), codes.long()) if codebook else levels * scale
    if number.low == 0 and not codebook:
        tensors["zero_point"] = -0.1 * torch.rand(scale.shape)
        floats += tensors["zero_point"]
    return tensors, floats.view(shape)


def write(folder, tensors, file="model.safetensors", **settings):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / file)
    settings = {"quant_method": "sdnq", "sdnq_version": "0.3.0", **settings}
    (folder / "quantization_config.json").write_text(json.dumps(settings))
    return folder
