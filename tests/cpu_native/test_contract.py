import re

import pytest

from treadle.config import FORMATS
from treadle.contract import checks
from treadle.contract.self_test import self_test
from treadle_cpu_native import _native

EMULATED = not any(needs for _, needs in _native.tiers()) and len(_native.tiers()) > 1
# The other tiers take all but some of their matmuls from these, or use no intrinsics.
WHOLE_TIERS = ("avx512_bw", "avx2", "neon")


def worth_emulating(check):
    """Emulation is slow, so it passes over the checks that would run the same code again."""
    tier = check.target.rpartition("/")[2]
    if tier == "portable":
        return False
    if check.name.startswith("matmul"):
        return not re.search(r"dtype=(auto|b?float16)", check.name)  # cpu_native ignores it
    if "decoder=" in check.name:
        return bool(re.search(r"invariance .*(=even, format=sym_int4|q4_k)", check.name))
    if "cache_dtype=rot_int8" in check.name:
        return tier in ("avx512", "avx_vnni")
    return tier in WHOLE_TIERS


CHECKS = [check for check in checks("cpu_native") if not EMULATED or worth_emulating(check)]


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_every_tier_keeps_the_contract(check):
    check.run()


@pytest.mark.parametrize("format", [f for f in FORMATS if not EMULATED or f == "rot_int4"])
def test_no_tier_is_passed_over_at_the_start_for_a_formats_own_rounding(native, format):
    """The int8 cache adds the most error to it."""
    self_test(native, "auto", [format], "int8", frozenset())


@pytest.mark.parametrize("format", [f for f in FORMATS if not EMULATED or f == "rot_int4"])
def test_no_tier_is_passed_over_at_the_start_for_the_rotated_cache(with_byte_dots, format):
    self_test(with_byte_dots, "auto", [format], "rot_int8", frozenset())
