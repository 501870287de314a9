import pytest

from support.generation import twins
from tiny_models import causal_model


@pytest.fixture(scope="package")
def models():
    """One trace serves every test. Larger weights than usual make each position matter."""
    return twins(causal_model(num_hidden_layers=2, initializer_range=0.08))
