import pytest

from treadle.contract import checks


@pytest.mark.parametrize("check", checks("cpu_native"), ids=str)
def test_every_tier_keeps_the_contract(check):
    check.run()
