"""Operands for elementwise tests, and when two results count as the same."""

import torch

import bitlathe as bl
from bitlathe.formats.qtypes import CODE_TYPES

# The modes whose last bit depends on the math library.
TRANSCENDENTAL = {
    *("exp", "expm1", "log", "log1p", "sin", "cos", "asin", "acos", "sigmoid", "tanh"),
    *("erf", "erfc", "erfinv", "erfcinv", "pow", "atan2", "log_sum_exp"),
    *("fuse_add_sigmoid", "fuse_add_tanh"),
}


def assert_matches(mode, actual, expected):
    """Equal codes, except that a transcendental mode may rarely be one code (or 1e-6) off."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    gaps = (actual.long() - expected.long()).abs()
    if mode not in TRANSCENDENTAL:
        assert not gaps.any()
    elif expected.dtype == torch.int32:
        assert (gaps <= (expected.double().abs() * 1e-6).clamp(min=1)).all()
    else:
        assert gaps.max() <= 1
        assert gaps.sum() <= 1 + gaps.numel() // 1000


def random_codes(dtype, shape):
    type = CODE_TYPES[dtype]
    return torch.randint(type.lowest, type.highest + 1, shape).to(type.dtype)


def qtype(dtype, scale, middle=0.47):
    """With the zero point that far up an unsigned range."""
    type = CODE_TYPES[dtype]
    return bl.QType(dtype, scale, 0 if type.lowest else round(middle * type.highest))


def check_against_reference(mode, *operands, out_type):
    """Returns the name of the kernel that ran."""
    results = []
    (choice,) = bl.explain(
        lambda: results.append(bl.ops.elementwise(mode, *operands, out_type=out_type))
    )
    assert choice.target != "reference"
    with bl.limit_isa("reference"):
        expected = bl.ops.elementwise(mode, *operands, out_type=out_type)
    assert_matches(mode, results[0].codes, expected.codes)
    if mode not in TRANSCENDENTAL:  # unused nibbles too
        assert torch.equal(results[0]._array.stored, expected._array.stored)
    assert results[0]._array.stored.is_contiguous()
    return choice.kernel
