import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import bitlathe as bl
from bitlathe.jit import host
from bitlathe.jit.targets import TARGETS

os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

NATIVE_TARGETS = [name for name, target in TARGETS.items() if host.objection(target) is None]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=NATIVE_TARGETS)
def isa(request):
    """Runs the test once on each target that this processor has."""
    with bl.limit_isa(request.param):
        yield request.param
