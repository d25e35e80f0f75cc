import pytest
import torch
from hypothesis import HealthCheck, settings

from stablib.experiments import reference as reference_module

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reference():
    if reason := reference_module.unavailable():
        pytest.skip(reason)
    return reference_module
