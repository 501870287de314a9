"""Gathers, scans, interpolation and norms of images, against PyTorch's own operators."""

import pytest
import torch
from torch.nn import functional as F

from support.guard import guarded
from support.plans import check, is_native, planned, thorough


def test_gathers(isa):
    def gathers(x, rows, columns):
        return (
            F.embedding(rows, x[0]) * 2,
            x[:, rows - 3],
            x[rows % 2, :, columns[:3].int()],
            x.index_select(-1, columns).softmax(-1),
            (x > 0).gather(2, columns.expand(1, 4, -1)),
        )

    arguments = torch.randn(2, 5, 37), torch.randint(5, (4, 3)), torch.randperm(37)
    assert is_native(check(gathers, *arguments))


@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_out_of_range_raises_and_reads_nothing(axis):
    pick = torch.compile(lambda x, n: x.index_select(axis, n) + 1, backend="bitlathe")
    x, indices = guarded(torch.randn(9, 9)), guarded(torch.arange(35) % 9)
    for place, bad in ((0, -1), (34, 9), (5, 1 << 40)):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for a table of 9 rows"):
            pick(x, indices.index_fill(0, torch.tensor(place), bad))
    assert torch.equal(planned(pick, x, indices), x.index_select(axis, indices) + 1)


def test_moving_elements():
    def moves(x):
        return (
            F.pad(x, (2, 1, 0, 3), "reflect") + F.pad(x, (-1, 4, 2, 1), "replicate"),
            x.roll((2, -3), (1, 3)).flip(0, 2),
            torch.stack([x.tril(1), x.triu(-1)], 1),
            x[0, 0].repeat(2, 1, 3),
        )

    assert is_native(check(moves, torch.randn(2, 3, 5, 6), dynamic=True))


def test_scans():
    def scans(x, mask):
        return (
            (x.cumsum(0), mask.cumsum(1) // 3 - mask.sum(1, keepdim=True) % 4),
            (*x.sort(stable=True), *x[1:].topk(3, 1), x.argmax(1), x.argmin(0)),
            (mask.any(1), mask.all()),
        )

    x = torch.randn(4, 21)
    x[0, 3:6], x[0, 9] = 0.5, torch.nan
    assert is_native(check(scans, x, x > 0))


@pytest.mark.parametrize(
    "mode",
    [
        "nearest",
        "bilinear",
        *(pytest.param(x, marks=thorough) for x in ("bicubic", "nearest-exact")),
    ],
)
def test_interpolation(mode):
    def resized(x):
        return F.interpolate(x, scale_factor=2, mode=mode), F.interpolate(x, (4, 9), mode=mode)

    x = torch.randn(2, 20, 5, 7)
    assert is_native(check(resized, x.contiguous(memory_format=torch.channels_last)))


@pytest.mark.parametrize("mode", ["bicubic", pytest.param("bilinear", marks=thorough)])
def test_antialiased_interpolation_of_a_position_table(mode):
    def resized(x):
        sizes = {"size": (5, 30)}, {"scale_factor": (1.3, 0.45)}
        return [F.interpolate(x, mode=mode, antialias=True, **size) for size in sizes]

    assert is_native(check(resized, torch.randn(1, 14, 13, 20).permute(0, 3, 1, 2)))


def test_adaptive_pooling_with_uneven_windows():
    def pooled(x):
        return F.adaptive_avg_pool2d(x, (3, 7)), F.adaptive_avg_pool2d(x, (12, 2))

    assert is_native(check(pooled, torch.randn(2, 20, 10, 9), dynamic=True))


def test_group_norm_in_either_layout_and_at_any_offset(isa):
    def norms(x, weight, bias):
        last = x.contiguous(memory_format=torch.channels_last)
        return (
            F.silu(F.group_norm(last, 4, weight, bias)),
            F.group_norm(x, 2, weight),
            F.instance_norm(last.flatten(2)),
        )

    x, vectors = torch.randn(2, 44, 15, 11), torch.randn(2, 44)
    assert is_native(check(norms, x, *vectors))
    results = planned(torch.compile(norms, backend="bitlathe"), x + 1000, *vectors)
    torch.testing.assert_close(results, norms(x, *vectors), atol=3e-3, rtol=0)


def test_scatters():
    def scatters(x, order, rows):
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(len(order))
        chosen = x.topk(2, 1).indices
        return (
            inverse,
            torch.zeros_like(x).index_add_(0, rows, x[:4] * 2),
            x.index_put((rows - 2,), x[0], accumulate=True),
            torch.zeros_like(x).scatter_(1, chosen, x).scatter(1, chosen[:2], 7.0),
            torch.histc(order.float(), bins=4, min=0, max=3),
        )

    assert is_native(
        check(scatters, torch.randn(5, 21), torch.randperm(7), torch.tensor([1, 4, 1, 0]))
    )


def test_writes_into_part_of_a_result():
    def writes(x):
        y = x * 2
        before = y + 1
        y[:, 1:3] += x[:, :2]
        y[0].relu_()
        return before, y.softmax(-1), F.pad(y[None], (2, 1), "circular")

    assert is_native(check(writes, torch.randn(3, 9)))
