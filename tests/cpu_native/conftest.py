import pytest
import torch

from tests.support import backends


def pytest_generate_tests(metafunc):
    if "tier" in metafunc.fixturenames:
        metafunc.parametrize("tier", backends.tiers(), indirect=True)


@pytest.fixture
def tier(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def native(tier):
    return backends.kernels("cpu_native", tier)


@pytest.fixture
def reference():
    return backends.kernels("reference")
