"""The architecture sweep, compiled. Tracing is slow, so all of it runs only on request:

BITLATHE_THOROUGH=1 pytest tests/graph/test_sweep.py
"""

import pytest

import bitlathe as bl
from integrations.test_architectures import ARCHITECTURES, answer, tiny_model
from support import THOROUGH
from support.plans import left_to_pytorch, planned
from tiny_models import error

_USUAL = ("gpt2", "t5", "vit", "mixtral")


@pytest.mark.filterwarnings("ignore:.*stayed float")
@pytest.mark.parametrize(
    ("kind", "loader"),
    sorted(
        (kind, loader)
        for loader, kinds in ARCHITECTURES.items()
        for kind in kinds.split()
        if kind in _USUAL or THOROUGH
    ),
)
def test_architecture(kind, loader):
    model = bl.quantize(tiny_model(loader, kind), bl.Scheme("int8", matmul="int16"))
    expected = answer(model)
    assert error(planned(answer, bl.compile(model)), expected) < 2e-3
    assert left_to_pytorch(answer, model) == [] or kind not in _USUAL
