"""Every number format's codes, against ml_dtypes and against the definition of a minifloat."""

import ml_dtypes
import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe.formats.catalog import NUMBERS, number_named
from bitlathe.formats.integer_range import range_of

NAMES = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "bfloat16"]
NAMES += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
STANDARD = {name: getattr(ml_dtypes, name) for name in NAMES} | {"float16": np.float16}


def all_codes(number):
    return np.arange(1 << number.bits, dtype=np.uint8 if number.bits <= 8 else np.uint16)


@pytest.mark.parametrize("name", STANDARD)
def test_every_code_decodes_as_in_ml_dtypes(name):
    number = NUMBERS[name]
    expected = all_codes(number).view(STANDARD[name]).astype(np.float32)
    finite = np.isfinite(expected)
    assert np.array_equal(np.isnan(number.levels), ~finite)
    assert number.levels[finite].tobytes() == expected[finite].tobytes()


@pytest.mark.parametrize("name", STANDARD)
def test_levels_ties_and_their_neighbours_encode_as_in_ml_dtypes(name):
    number = NUMBERS[name]
    ties = number.ladder[1:] / 2 + number.ladder[:-1] / 2
    values = np.concatenate(
        [number.ladder, ties, *(np.nextafter(ties, e) for e in (-np.inf, np.inf))]
    )
    values = values.astype(np.float32)
    found = number.decode(number.encode(torch.from_numpy(values)))
    assert np.array_equal(found.numpy(), values.astype(STANDARD[name]).astype(np.float32))


def test_every_format_encodes_its_own_levels_and_saturates():
    for number in NUMBERS.values():
        ladder = torch.from_numpy(number.ladder)
        assert torch.equal(number.decode(number.encode(ladder)), ladder), number.name
        ends = number.round(torch.tensor([-3.4e38, 3.4e38]))
        assert ends.tolist() == [number.low, number.high], number.name


@pytest.mark.parametrize(
    ("name", "ladder"),
    [
        ("float2_e1m0fn", [-2, 0, 2]),
        ("float3_e1m2fnu", [0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5]),
        ("float3_e3m0fnu", [0, 0.25, 0.5, 1, 2, 4, 8, 16]),
        ("float1_e1m0fnu", [0, 2]),
    ],
)
def test_minifloats_that_no_library_has(name, ladder):
    assert NUMBERS[name].ladder.tolist() == ladder


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("fp8", "float8_e4m3fn"),
        ("fp16", "float16"),
        ("bf16", "bfloat16"),
        ("bool", "uint1"),
        ("fp1", "float1_e1m0fnu"),
        ("fp3", "float3_e1m1fn"),
        ("fp4", "float4_e2m1fn"),
        ("fp6", "float6_e3m2fn"),
        ("fp9", "float9_e4m4fn"),
        ("fp12", "float12_e5m6fn"),
        ("ufp8", "float8_e4m4fnu"),
        ("ufp16", "float16_e5m11fnu"),
    ],
)
def test_an_alias_is_the_same_scheme(alias, name):
    assert bl.Scheme(alias) == bl.Scheme(name)
    assert bl.Scheme(alias).weights == name


def test_the_all_finite_e4m3_reaches_further_than_the_standard_one():
    assert (NUMBERS["float8_e4m3fn_sdnq"].high, number_named("fp8").high) == (480, 448)


def test_an_integer_range_is_within_a_two_thousandth_of_the_largest_level():
    for number in NUMBERS.values():
        if own := range_of(number):
            integers = np.rint(number.ladder / own.unit)
            error = np.abs(integers * own.unit - number.ladder).max()
            assert (integers[0], integers[-1]) == (own.low, own.high), number.name
            assert error <= (0 if own.exact else number.high / 2000), number.name
