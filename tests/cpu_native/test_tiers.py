import logging
import os
from pathlib import Path

import pytest

from tests.support import backends
from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.runtime.plugins import Plugin
from treadle.runtime.selection import rank_backends
from treadle_cpu_native import _native
from treadle_cpu_native.tiers import probe_tiers

TIERS = [
    ("amx", {"avx512f", "os_avx512", "amx_tile", "os_amx"}),
    ("avx512", {"avx512f", "os_avx512"}),
    ("avx2", {"avx2"}),
    ("portable", set()),
]
EVERYTHING = set.union(*(needs for _, needs in TIERS))


def choose(features, **settings):
    plugin = Plugin("cpu_native", None, probe_tiers(TIERS, features))
    return rank_backends(EngineConfig(model="", **settings), [plugin])[0].device.tier


@pytest.mark.parametrize(
    ("missing", "taken", "why"),
    [
        ({"amx_tile", "os_amx"}, "avx512", "this CPU lacks amx_tile"),
        ({"os_amx"}, "avx512", "did not grant the AMX tiles"),
        ({"os_avx512", "os_amx"}, "avx2", "does not save the AVX-512 registers"),
        (EVERYTHING, "portable", "this CPU lacks avx2"),
    ],
)
def test_the_next_tier_is_taken_and_the_log_says_why(caplog, missing, taken, why):
    with caplog.at_level(logging.INFO):
        assert choose(EVERYTHING - missing) == taken
    assert why in caplog.text


def test_a_tier_can_be_forced():
    assert (choose(EVERYTHING), choose(EVERYTHING, cpu_isa="avx2")) == ("amx", "avx2")


def test_forcing_a_tier_that_the_cpu_lacks_is_an_error():
    with pytest.raises(TreadleError, match=r"--cpu-isa avx512 .* lacks avx512f.* avx2, portable"):
        choose({"avx2"}, cpu_isa="avx512")


def test_the_kernels_themselves_refuse_a_tier_that_cannot_run():
    unusable = {name for name, _ in _native.tiers()} - set(backends.tiers())
    for tier in {"no_such_tier", *unusable}:
        with pytest.raises(ValueError, match="cannot run on this CPU"):
            _native.Runtime(tier, 1)


@pytest.mark.skipif(not os.access("/proc/cpuinfo", os.R_OK), reason="needs Linux")
def test_detection_agrees_with_the_operating_system():
    listed = set(Path("/proc/cpuinfo").read_text().split())
    asked = {"avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "asimddp"}
    assert _native.cpu_features() & asked == listed & asked


def test_the_emulated_build_has_every_tier(request):
    if not request.config.getoption("--native-module"):
        pytest.skip("needs the emulated build, which .ci/run makes")
    assert backends.tiers() == [
        "amx",
        "avx512_bf16",
        "avx512",
        "avx512_bw",
        "avx_vnni",
        "avx2",
        "neon",
        "portable",
    ]
