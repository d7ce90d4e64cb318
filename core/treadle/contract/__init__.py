"""The contract suite, for a backend author's own tests:

@pytest.mark.parametrize("check", treadle.contract.checks("mine"), ids=str)
def test_contract(check):
    check.run()
"""

from treadle.contract.assertions import ContractError
from treadle.contract.suite import Check, checks

__all__ = ["Check", "ContractError", "checks"]
