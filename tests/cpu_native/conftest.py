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
def with_byte_dots(native, tier):
    if "rot_int8" not in backends.device("cpu_native", tier).cache_dtypes:
        pytest.skip("this tier has no rot_int8 cache")
    return native


@pytest.fixture
def reference():
    return backends.kernels("reference")
