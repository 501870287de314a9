"""When two elementwise results count as the same."""

import torch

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
