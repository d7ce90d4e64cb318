"""The reference's one hook. The core already uses its kernels wherever a backend has none."""

from treadle.backend import (
    CONTRACT_VERSION,
    WEIGHT_FORMATS,
    Device,
    Probe,
    available_memory,
    hookimpl,
)
from treadle.config import CACHE_DTYPES


@hookimpl
def treadle_probe() -> Probe:
    device = Device(
        name="cpu",
        tier="torch",
        score=1,
        memory=available_memory(),
        formats=tuple(WEIGHT_FORMATS),
        cache_dtypes=CACHE_DTYPES,
    )
    return Probe(contract_version=CONTRACT_VERSION, devices=(device,))
