"""Attention over pages: generated code against the reference, and both against torch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import bitlathe as bl
from bitlathe.formats.pages import CACHE_FORMATS, PAGE, HeadLayout, PageTable, Place, Run, Runs
from bitlathe.kernels.problems.attention import AttentionProblem, Extras, Scoring
from bitlathe.kernels.tables.attention import ATTENTION
from support.guard import guarded
from tiny_models import error

KEY_HEADS, PLACE = 2, Place(shelf=1, offset=128)
ERRORS = {"float32": 2e-6, "float16": 1e-3, "int16": 5e-4, "int8": 2e-2}  # against floats
CAUSAL = Scoring(0.2, causal=True)


def problem_for(format, depth=24, value_depth=40, group=3, **options):
    layout = HeadLayout(CACHE_FORMATS[format], depth, value_depth)
    return AttentionProblem(layout, torch.float32, group, **{"scoring": CAUSAL} | options)


def operands(problem, tokens):
    layout, heads = problem.layout, KEY_HEADS * problem.group
    shapes = (heads, layout.depth), (KEY_HEADS, layout.depth), (KEY_HEADS, layout.value_depth)
    return [guarded(torch.randn(1, tokens, *shape)).transpose(1, 2) for shape in shapes]


def table_for(problem, tokens):
    """Its pages start out full of NaN."""
    table, size = PageTable(2), PLACE.offset + KEY_HEADS * problem.layout.bytes
    for number in range(-(-tokens // PAGE)):
        table.put(number, PLACE.shelf, guarded(torch.full((size,), 255, dtype=torch.uint8)))
    return table


def attend(problem, runs, query, key, value, extras=Extras()):  # noqa: B008
    kernel, runs = ATTENTION.choose(problem)[1], Runs(runs)
    out = guarded(query.new_empty(*query.shape[:3], problem.layout.value_depth))
    kernel.store(key, value, runs, PLACE)
    kernel.attend(query, runs, PLACE, extras, out)
    return out


def in_pieces(problem, tensors, edges, extras=Extras()):  # noqa: B008
    table, outs = table_for(problem, edges[-1]), []
    for start, stop in zip([0, *edges], edges, strict=False):
        own = extras._replace(mask=None if extras.mask is None else extras.mask[:, :, start:stop])
        run = Run(0, stop - start, start, stop, table)
        outs.append(attend(problem, [run], *(x[:, :, start:stop] for x in tensors), own))
    return torch.cat(outs, 2)


@pytest.mark.parametrize("format", ERRORS)
def test_a_rows_result_is_right_and_does_not_depend_on_its_pass(isa, format):
    problem = problem_for(format)
    tensors = operands(problem, 301)
    whole = in_pieces(problem, tensors, [301])
    assert ATTENTION.choose(problem)[0].kernel == f"attention.{isa}"
    assert torch.equal(whole, in_pieces(problem, tensors, [1, 4, 63, 65, 250, 259, 260, 262, 301]))
    expected = F.scaled_dot_product_attention(*tensors, is_causal=True, scale=0.2, enable_gqa=True)
    assert error(whole, expected) < ERRORS[format]
    with bl.limit_isa("reference"):
        assert error(whole, in_pieces(problem, tensors, [301])) < min(ERRORS[format], 1e-3)


def test_windows_caps_masks_and_sinks(isa):
    scoring = replace(CAUSAL, window=70, softcap=1.5)
    problem = problem_for("int16", scoring=scoring, mask_dtype=torch.float32, has_sinks=True)
    tensors = operands(problem, 340)
    extras = Extras(guarded(torch.randn(1, 6, 340, 340)), guarded(torch.randn(6) + 2))
    ours = in_pieces(problem, tensors, [100, 320, 329, 330, 340], extras)
    assert torch.equal(ours, in_pieces(problem, tensors, [340], extras))
    with bl.limit_isa("reference"):
        assert error(ours, in_pieces(problem, tensors, [340], extras)) < 5e-4


def test_sequences_of_different_lengths_share_a_pass():
    problem, lengths = problem_for("int16"), (3, 600, 65)
    sequences = [operands(problem, length) for length in lengths]
    runs, alone = [], []
    for number, (tensors, length) in enumerate(zip(sequences, lengths, strict=True)):
        table = table_for(problem, length)
        alone.append(attend(problem, [Run(0, length, 0, length, table)], *tensors)[:, :, -2:])
        runs.append(Run(2 * number, 2, length - 2, length, table))
    tails = (torch.cat([x[:, :, -2:] for x in kind], 2) for kind in zip(*sequences, strict=True))
    assert torch.equal(attend(problem, runs, *tails), torch.cat(alone, 2))


@pytest.mark.parametrize("format", ["float16", "int16"])
@pytest.mark.parametrize("size", [0.0, 1e-8, 1e8])
def test_no_magnitude_overflows_sixteen_bits(format, size):
    """Equal scores and values with one large column bring the integer sums to their bounds."""
    problem = problem_for(format)
    query, key, value = (torch.zeros_like(x) for x in operands(problem, 260))
    query[..., 0], key[..., 0], value[..., 0] = 1.0, size, -size
    out = in_pieces(problem, (query, key, value), [260])
    torch.testing.assert_close(out, value.repeat_interleave(3, 1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("format", ["int16", "int8"])
def test_nan_is_not_rounded_away(format):
    problem = problem_for(format)
    for spoilt in range(3):
        tensors = operands(problem, 5)
        tensors[spoilt][0, 0, 4, 1] = torch.nan
        assert in_pieces(problem, tensors, [4, 5]).isnan().any(-1)[0, 0].tolist() == [0, 0, 0, 0, 1]
