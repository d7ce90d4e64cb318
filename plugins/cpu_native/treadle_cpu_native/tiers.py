"""Which tiers of kernels this CPU can run, and why not the others."""

from collections.abc import Sequence, Set

from treadle.backend import Device, Probe, Unavailable, available_memory
from treadle_cpu_native import _native
from treadle_cpu_native.compiler import OPS

# Written out, not imported: it is the version that this plugin was written for.
_CONTRACT_VERSION = 1
_PORTABLE_SCORE = 50

_WITHHELD = {
    "os_avx": "the operating system does not save the AVX registers",
    "os_avx512": "the operating system does not save the AVX-512 registers",
    "os_amx": "the kernel did not grant the AMX tiles (that takes Linux 5.16 or newer)",
}


def probe_tiers(tiers: Sequence[tuple[str, Set[str]]], features: Set[str]) -> Probe:
    """`tiers` are names and needed features, fastest first."""
    devices, unavailable = [], []
    memory = available_memory()
    for rank, (tier, needs) in enumerate(tiers, start=1):
        if missing := needs - features:
            unavailable.append(_explain(tier, missing))
            continue
        devices.append(
            Device(
                name="cpu",
                tier=tier,
                score=_PORTABLE_SCORE + len(tiers) - rank,
                memory=memory,
                formats=tuple(_native.formats()),
                cache_dtypes=_cache_dtypes(tier),
                batch_invariant=True,
                splits_by_node=True,
                ops=OPS,
            )
        )
    return Probe(
        contract_version=_CONTRACT_VERSION, devices=tuple(devices), unavailable=tuple(unavailable)
    )


def _cache_dtypes(tier: str) -> tuple[str, ...]:
    """int16 and rot_int8 are only there to be fast, which takes instructions of their own."""
    offered = {
        "int16": tier not in ("neon", "portable"),
        "rot_int8": tier in ("amx", "avx512_bf16", "avx512", "avx_vnni"),
    }
    return tuple(name for name in _native.CacheType.__members__ if offered.get(name, True))


def _explain(tier: str, missing: Set[str]) -> Unavailable:
    if lacking := sorted(missing - _WITHHELD.keys()):
        reason = f"this CPU lacks {', '.join(lacking)}"
        return Unavailable(tier=tier, reason=reason, remedy="Use a tier that it has.")
    reason = next(text for name, text in _WITHHELD.items() if name in missing)
    return Unavailable(tier=tier, reason=reason, remedy="Update the kernel or the hypervisor.")
