import pytest
import torch

import bitlathe as bl
from bitlathe.formats.qtypes import CODE_TYPES
from bitlathe.kernels.formulas import MODES, PREDICATES, operand_count
from support.elementwise import assert_matches

pytestmark = pytest.mark.gpu


def both(device, function, *tensors):
    """`function` gives a tensor."""
    with bl.limit_isa("reference"):
        expected = function(*tensors)
    results = []
    choices = bl.explain(lambda: results.append(function(*(t.to(device) for t in tensors))))
    assert {choice.target for choice in choices} == {"cuda"}
    return results[0].cpu(), expected


def qtype(name, scale):
    return bl.QType(name, scale, 7 if name.startswith("qu") else 0)


def check(device, mode, shapes, source="qint8", result="qint8", view=lambda codes: codes):
    type = CODE_TYPES[source]
    low, high = max(type.lowest, -300), min(type.highest, 300)

    def apply(*codes):
        operands = [bl.QTensor(view(c), qtype(source, 1 / 32 * 2**i)) for i, c in enumerate(codes)]
        return bl.ops.elementwise(mode, *operands, out_type=qtype(result, 0.0625)).codes

    codes = [torch.randint(low, high + 1, shape, dtype=type.dtype) for shape in shapes]
    assert_matches(mode, *both(device, apply, *codes))


@pytest.mark.parametrize("mode", MODES)
def test_modes(device, mode):
    check(device, mode, [(2000,)] * operand_count(MODES[mode]))


@pytest.mark.parametrize(
    ("source", "result"),
    [("quint8", "qint32"), ("qint32", "quint8"), ("qint4", "quint4"), ("quint4", "qint4")],
)
@pytest.mark.parametrize(
    "shapes", [[(3, 1, 7), (5, 7)], [(4, 6), (4, 6)], [(3, 1), (1,)], [(), ()]], ids=str
)
def test_types_and_broadcasting(device, source, result, shapes):
    check(device, "true_div", shapes, source, result)


def test_strides_and_several_programs(device):
    check(device, "sub", [(140, 67)] * 2, view=lambda codes: codes[::2].T)


def test_conversions(device):
    type, x = qtype("quint8", 0.5), torch.arange(-40, 600) / 4
    x[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert torch.equal(*both(device, lambda x: type.quantize(x.bfloat16()).dequantize(), x))


@pytest.mark.parametrize("mode", PREDICATES)
def test_bool_valued_modes(device, mode):
    floats = torch.tensor([torch.nan, -torch.inf, -0.0, 0.0, 1.5, torch.inf], dtype=torch.bfloat16)
    count = operand_count(PREDICATES[mode])
    others = [torch.tensor([2**30, 2**30 + 1, -1], dtype=torch.int32), torch.tensor([False, True])]
    for x in [floats, *others * (count - 1)]:
        operands = (x[:, None], x)[:count]
        assert torch.equal(*both(device, lambda *xs: bl.ops.elementwise(mode, *xs), *operands))
