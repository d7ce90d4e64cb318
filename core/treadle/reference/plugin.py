"""The reference's one hook. The core already uses its kernels wherever a backend has none."""

from treadle.backend import CONTRACT_VERSION, Device, Probe, available_memory, hookimpl
from treadle.config import CACHE_DTYPES, FORMATS


@hookimpl
def treadle_probe() -> Probe:
    device = Device(
        name="cpu",
        tier="torch",
        score=1,
        memory=available_memory(),
        formats=FORMATS,
        cache_dtypes=CACHE_DTYPES,
    )
    return Probe(contract_version=CONTRACT_VERSION, devices=(device,))
