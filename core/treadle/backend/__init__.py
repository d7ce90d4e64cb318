"""Everything that a backend may import from the core."""

from treadle.backend.devices import Device, Probe, Setup, Unavailable
from treadle.backend.hooks import CONTRACT_VERSION, hookimpl
from treadle.backend.kernels import (
    AttentionKernel,
    Batch,
    CacheOps,
    CacheSpec,
    Draws,
    Matmul,
    Sampler,
    Step,
    WeightLoader,
)
from treadle.backend.program import (
    Add,
    Attention,
    CacheWrite,
    Embed,
    GatedSilu,
    Linear,
    Op,
    Program,
    RmsNorm,
    Rotary,
    SelectRows,
    Split,
)
from treadle.backend.weights import GROUP_SIZE, Weight
from treadle.errors import TreadleError
from treadle.resources import available_memory

__all__ = [
    "CONTRACT_VERSION",
    "GROUP_SIZE",
    "Add",
    "Attention",
    "AttentionKernel",
    "Batch",
    "CacheOps",
    "CacheSpec",
    "CacheWrite",
    "Device",
    "Draws",
    "Embed",
    "GatedSilu",
    "Linear",
    "Matmul",
    "Op",
    "Probe",
    "Program",
    "RmsNorm",
    "Rotary",
    "Sampler",
    "SelectRows",
    "Setup",
    "Split",
    "Step",
    "TreadleError",
    "Unavailable",
    "Weight",
    "WeightLoader",
    "available_memory",
    "hookimpl",
]
