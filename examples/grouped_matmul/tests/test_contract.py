import pytest

from treadle.contract import checks


@pytest.mark.parametrize("check", checks("grouped_matmul", options={"tile_rows": "24"}), ids=str)
def test_contract(check):
    check.run()
