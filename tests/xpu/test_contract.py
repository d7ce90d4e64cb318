import pytest

from treadle.contract import checks


def pytest_generate_tests(metafunc):
    chosen, cases = metafunc.config.getoption("--xpu-kernels", None), []
    for kernels in ("sycl", "ipex"):
        listed = checks("xpu", options={"kernels": kernels}) if kernels == chosen else [kernels]
        cases += [pytest.param(check, marks=pytest.mark.xpu_kernels(kernels)) for check in listed]
    metafunc.parametrize("check", cases, ids=str)


def test_the_kernels_keep_the_contract(check):
    check.run()
