import pytest
import torch

from bitlathe.fit.updates import Update
from bitlathe.formats.canonical import Header, deserialize, serialize
from support.scale_kinds import SCALE_KINDS, with_random_numbers
from tiny_models import error


@pytest.mark.parametrize("kind", SCALE_KINDS)
def test_an_update_means_the_same_for_every_kind_of_scale(kind):
    weight = with_random_numbers(SCALE_KINDS[kind], (20, 300))
    coded = weight._layout.unpack(weight._buffer)
    floats = coded.values()
    update = Update(floats.std() * torch.randn(2, 20), torch.randn(2, 300))
    update = update.times_rows(0.5 + torch.rand(20)).times_columns(0.5 + torch.rand(300))
    changed = update.of_codes(coded)
    header = Header((20, 300), torch.float32, weight.scheme, changed.format)
    _, saved = deserialize(serialize(header, changed))
    assert torch.equal(saved.codes, coded.codes)
    assert error(saved.values(), update.of_floats(floats)) < 0.005
