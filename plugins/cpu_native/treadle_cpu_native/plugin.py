"""The hooks of `cpu_native`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from treadle.backend import (
    AttentionKernel,
    CacheOps,
    Caches,
    Matmul,
    Probe,
    Program,
    Sampler,
    Setup,
    Step,
    WeightLoader,
    hookimpl,
)
from treadle_cpu_native import _native, kernels
from treadle_cpu_native.compiler import compile_program
from treadle_cpu_native.stamp import check_stamp
from treadle_cpu_native.tiers import probe_tiers


@hookimpl
def treadle_probe() -> Probe:
    check_stamp()
    return probe_tiers(_native.tiers(), _native.cpu_features())


@hookimpl
def treadle_open(setup: Setup) -> _native.Runtime:
    return _native.Runtime(setup.device.tier, setup.threads)


@hookimpl
def treadle_weight_loader(runtime: _native.Runtime) -> WeightLoader:
    return kernels.PackedWeights(runtime)


@hookimpl
def treadle_matmul(runtime: _native.Runtime) -> Matmul:
    return partial(kernels.matmul, runtime)


@hookimpl
def treadle_cache_ops(runtime: _native.Runtime) -> CacheOps:
    return kernels.PagedCache(runtime)


@hookimpl
def treadle_attention(runtime: _native.Runtime) -> AttentionKernel:
    return partial(kernels.attention, runtime)


@hookimpl
def treadle_compile(
    runtime: _native.Runtime, program: Program, weights: Mapping[str, Any], caches: Caches
) -> Step | None:
    return compile_program(runtime, program, weights, caches)


@hookimpl
def treadle_sampler(runtime: _native.Runtime) -> Sampler:
    return partial(kernels.draw_tokens, runtime)
