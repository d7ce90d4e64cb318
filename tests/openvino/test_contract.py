from importlib.util import find_spec

import pytest

from treadle.contract import checks

CHECKS = checks("openvino", device="cpu") if find_spec("openvino") else [None]


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_the_cpu_device_keeps_the_contract(check):
    check.run()
