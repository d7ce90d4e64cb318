import pytest
import torch

from tests.support import backends


@pytest.fixture(params=backends.TIERS)
def tier(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def native(tier):
    return backends.kernels("cpu_native", tier)


@pytest.fixture
def reference():
    return backends.kernels("reference")
