import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import bitlathe as bl
from bitlathe.dispatch import best_target
from bitlathe.jit import host
from bitlathe.jit.settings import cache_folder
from bitlathe.jit.targets import TARGETS
from support import foreign

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["BITLATHE_PLAN_CACHE_MB"] = "0"  # so that no test depends on what another has traced
os.environ["BITLATHE_WEIGHT_CACHE_MB"] = "0"
if not torch.cuda.is_available():  # Triton reads this as it is imported, which torch may do first
    os.environ.setdefault("TRITON_INTERPRET", "1")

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


def pytest_addoption(parser):
    parser.addoption(
        "--isa",
        action="append",
        choices=[*TARGETS, "native"],
        help="targets for the kernel tests, emulated or simulated where this processor lacks "
        "them; 'native' is all that it has. By default: its best one, and 'portable'",
    )


def pytest_configure(config):
    asked = config.getoption("isa") or [best_target().name, "portable"]
    names = [each for name in asked for each in (NATIVE_TARGETS if name == "native" else [name])]
    config.isa_names = list(dict.fromkeys(names))
    if absent := set(names) - set(NATIVE_TARGETS):
        foreign.install(absent)


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", metafunc.config.isa_names, indirect=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def isa(request):
    """Runs the test once on each target that `--isa` names."""
    with bl.limit_isa(request.param):
        yield request.param


@pytest.fixture
def saving(monkeypatch, tmp_path):
    """Saves plans, in a folder of their own that has all kernels. Lists the graphs traced."""
    from bitlathe.graph import traced  # it imports Dynamo

    made, trace, folder = [], traced.trace, cache_folder()
    monkeypatch.setattr(traced, "trace", lambda *a: made.append(trace(*a)) or made[-1])
    monkeypatch.setenv("BITLATHE_PLAN_CACHE_MB", "10")
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path))
    for kernel in (*folder.glob("*.kernel"), *folder.glob("*.alias")):
        (tmp_path / kernel.name).symlink_to(kernel)
    return made
