"""Each rule and kernel against PyTorch's own operator."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from support.guard import guarded
from support.plans import check, is_native, planned


def kernels(choices):
    return [choice.op for choice in choices if choice.op != "plan"]


def test_float_formulas():
    def formulas(x, y):
        return (
            F.gelu(x) + F.gelu(y, approximate="tanh") + F.silu(x) * F.hardswish(y),
            F.leaky_relu(x, 0.2) + F.softplus(y, 2) - F.elu(x) + F.hardsigmoid(y) + F.relu6(x),
            torch.add(x.exp(), y.tanh(), alpha=3) / (2 - x.sigmoid()) + x.abs().pow(1.5) + y**3,
            x.clamp(-1, 0.5) + torch.maximum(x, y).floor() + x.square().add(1).rsqrt().log(),
        )

    x = torch.randn(5, 37) * 3
    x[0, 0] = torch.nan
    assert is_native(check(formulas, x, torch.randn(37)))


def test_masks_and_integers():
    def masks(x, ids):
        places = torch.arange(2, 2 + 3 * x.shape[1], 3)
        hidden = ~((places[None] <= ids[:, None]) & (ids[:, None] != 7)) | (x > 1)
        return (
            x.masked_fill(hidden, -torch.inf),
            (ids * 2 - 1).int(),
            torch.full_like(x, x.shape[0]),
        )

    assert is_native(check(masks, torch.randn(6, 19), torch.arange(0, 42, 7), dynamic=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_is_one_loop(dtype):
    def norm(x, residual, weight):
        wide = (x + residual).float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype)

    arguments = (torch.randn(shape).to(dtype) for shape in [(3, 90, 67), (90, 67), (67,)])
    assert kernels(check(norm, *arguments, tolerance=2 * torch.finfo(dtype).eps + 1e-5)) == ["loop"]


def test_a_rotary_embedding_is_one_loop():
    def rotate(x, cos, sin):
        x = x.view(2, 5, 3, 24).transpose(1, 2)
        return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin

    assert kernels(check(rotate, torch.randn(2, 5, 72), *torch.randn(2, 5, 24))) == ["loop"]


def test_reductions(isa):
    def reductions(x):
        return x.softmax(1), F.layer_norm(x, (7, 21)), x.amin((1, 2)), x.var(-1), x.sum()

    assert is_native(check(reductions, torch.randn(3, 7, 21) + 5))


def test_rows_of_one_element():
    check(lambda x: (x.log_softmax(-1), x.mean(-1) + 1, F.normalize(x.T)), torch.randn(5, 1))


def test_loops_stay_inside_their_tensors():
    compiled = torch.compile(lambda x: (x * 2).softmax(-1), backend="bitlathe", dynamic=True)
    for length in (2, 15, 17, 33):
        x = guarded(torch.randn(3, length))
        torch.testing.assert_close(planned(compiled, x), (x * 2).softmax(-1))


def test_attention(isa):
    def attend(q, k, v, mask):
        attention = F.scaled_dot_product_attention
        repeated = (x.repeat_interleave(3, 1) for x in (k, v))
        return attention(q, k, v, is_causal=True, enable_gqa=True), attention(q, *repeated, mask)

    for queries, keys in [(101, 101), (4, 141), (18, 7)]:
        q, (k, v) = torch.randn(2, queries, 6, 20).transpose(1, 2), torch.randn(2, 2, 2, keys, 20)
        mask = torch.rand(2, 1, queries, keys) > 0.3
        mask[0, 0, 1] = False  # a query that sees nothing
        mask[1, 0, 2, :-1] = False  # and one that sees nothing in its first chunks
        assert kernels(check(attend, q * 3, k, v, mask)) == ["attention", "loop", "attention"]


def test_attention_stays_within_its_operands_at_any_number_of_queries():
    attend = torch.compile(F.scaled_dot_product_attention, backend="bitlathe")
    for queries, keys in [(9, 50), (2, 65), (70, 3), (3, 129)]:
        shapes = [(1, 3, queries, 7), (1, 3, keys, 7), (1, 3, keys, 7), (queries, keys)]
        *operands, mask = (guarded(torch.randn(shape)) for shape in shapes)
        expected = F.scaled_dot_product_attention(*operands, mask)
        torch.testing.assert_close(planned(attend, *operands, mask), expected)
    sideways = torch.randn(keys, queries).T
    assert kernels(check(F.scaled_dot_product_attention, *operands, sideways))[-1] == "attention"


def test_attention_in_halves():
    q, k, v = torch.randn(3, 1, 2, 21, 16).bfloat16()
    choices = check(
        lambda *x: F.scaled_dot_product_attention(*x, scale=0.5), q, k, v, tolerance=0.03
    )
    assert kernels(choices) == ["attention"]


def test_pooling():
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, 1),
        )

    x = torch.randn(2, 35, 10, 11)
    assert is_native(check(pools, x))
    assert is_native(check(pools, x.contiguous(memory_format=torch.channels_last)))


def test_operators_without_a_kernel_run_between_native_stretches():
    def mixed(x):
        values, places = (x * 2).cumprod(1).cummax(1)
        return values + places, x.double().exp(), F.max_pool1d(x, 2, return_indices=True)

    choices = check(mixed, torch.randn(4, 9), dynamic=True)
    assert [c.op for c in choices[:4]] == [
        "plan",
        "loop",
        "aten.cumprod.default",
        "aten.cummax.default",
    ]
    assert "float64" in str(choices)


def test_writes_reach_arguments_and_their_views():
    def update(cache, row):
        before = cache * 2
        cache[1] = row
        cache[:, ::2] += 1
        return before + cache, cache[1:], cache

    check(update, torch.randn(3, 8), torch.randn(8))
    x, compiled = (
        torch.ones(4),
        torch.compile(lambda a, b: (b * 3, a.add_(1))[0] + b, backend="bitlathe"),
    )
    assert planned(compiled, x, x[:]).tolist() == [5.0] * 4


def test_random_numbers_are_drawn_in_order():
    def noisy(x):
        torch.rand(3)
        return F.dropout(x + 1) + torch.randn_like(x)

    x, results = torch.ones(50), []
    for function in (noisy, partial(planned, torch.compile(noisy, backend="bitlathe"))):
        torch.manual_seed(1)
        results.append(function(x))
    torch.testing.assert_close(*results)


def test_empty_tensors():
    check(lambda x, y: (x * 2, x.sum(0), torch.cat([x, y]) + 1), torch.ones(0, 4), torch.ones(2, 4))
