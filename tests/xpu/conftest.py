"""Tests that need Intel's runtimes run only when they are asked for, and are then never skipped."""

import pytest

from tests.support import backends
from treadle.contract.assertions import one_torch_thread

NEEDS = {
    "sycl": "needs the SYCL library: `make xpu`, then `pytest tests/xpu --xpu-kernels sycl`",
    "ipex": "needs torch 2.8 and intel-extension-for-pytorch, which .ci/ipex installs",
}


def pytest_addoption(parser):
    parser.addoption("--xpu-kernels", choices=list(NEEDS), help="which of xpu's kernels to test")


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--xpu-kernels", None)
    for item in list(items):
        if (mark := item.get_closest_marker("xpu_kernels")) and mark.args[0] != chosen:
            if chosen:
                items.remove(item)
            else:
                item.add_marker(pytest.mark.skip(NEEDS[mark.args[0]]))


@pytest.fixture(autouse=True)
def _quiet_torch():
    with one_torch_thread():  # idle torch threads would spin on the CPU device's cores
        yield


@pytest.fixture(scope="session")
def sycl():
    """On the best device: a GPU if there is one."""
    return backends.kernels("xpu", dtype="float32")
