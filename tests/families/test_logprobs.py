"""The families of tests/support/families.py, from safetensors, against transformers in float32."""

from functools import cache
from importlib.util import find_spec

import pytest
import torch

from tests.support import backends, families
from tests.support.families import SMALL, TOKENS
from treadle.contract.assertions import one_torch_thread

opened = cache(backends.kernels)


@pytest.fixture(autouse=True)
def _one_thread():
    with one_torch_thread():
        yield


def assert_matches(folder, wanted, backend="reference", compiled=None):
    kernels = opened(backend, threads=2, dtype="float32")
    got = backends.folder_logprobs(kernels, folder, TOKENS, compiled=compiled)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu_native", "openvino", "version 1"])
@pytest.mark.parametrize("name", SMALL)
def test_each_family_on_each_backend(name, backend, request):
    if backend == "openvino" and not find_spec("openvino"):
        pytest.skip("openvino is not installed")
    if backend == "version 1":
        backend = request.getfixturevalue("version_one")
    assert_matches(families.folder_of(name), families.logprobs_of(name), backend)
