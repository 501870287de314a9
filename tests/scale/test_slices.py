import pytest
import torch

import bitlathe as bl
from bitlathe.formats.canonical import deserialize, serialize
from bitlathe.formats.slices import covering_columns, read_slice

SCHEMES = [
    bl.Scheme("int8"),
    bl.Scheme("int3", group_size=24),
    bl.Scheme("int4", group_size="tensor"),
    bl.Scheme("fp8"),
    bl.Scheme("uint4", codebook=True),
    bl.Scheme("int5", hadamard=True, svd_rank=3),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.weights)
@pytest.mark.parametrize("columns", [range(204), range(102), range(102, 204), range(97, 99)])
def test_a_slice_has_the_numbers_of_the_whole(scheme, columns):
    with bl.limit_isa("reference"):
        whole = bl.QWeight.from_float(torch.randn(37, 204), scheme)
        header, coded = read_slice(whole._to_canonical(), range(5, 22), columns)
        held = covering_columns(header.format, columns, 204)
        assert set(columns) <= set(held)
        expected = whole.dequantize()[5:22, held.start : held.stop]
        assert torch.equal(bl.QWeight._from_coded(header, coded).dequantize(), expected)


@pytest.mark.parametrize(("rows", "columns"), [(range(4), range(64)), (range(8), range(32))])
def test_the_rest_is_not_decoded(rows, columns):
    scheme = bl.Scheme("int4", group_size=32)
    header, coded = deserialize(bl.QWeight.from_float(torch.randn(8, 64), scheme)._to_canonical())
    coded.scaling[-1, -1, -1] = torch.nan
    data = serialize(header, coded)
    read_slice(data, rows, columns)
    with pytest.raises(ValueError, match="NaN"):
        read_slice(data, range(8), range(64))
