"""A backend's kernels, with the reference's in place of those that it does not supply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.backend import (
    AttentionKernel,
    CacheOps,
    Matmul,
    Program,
    Sampler,
    Setup,
    Step,
    WeightLoader,
)
from treadle.backend.hooks import Hooks
from treadle.runtime.plugins import check_kernel
from treadle.runtime.reference import CanonicalWeights, PagedCache, attention, draw_tokens, matmul


@dataclass(frozen=True)
class Kernels:
    weights: WeightLoader
    matmul: Matmul
    cache: CacheOps
    attention: AttentionKernel
    sampler: Sampler
    compile: Callable[[Program, Mapping[str, Any], Any], Step | None]


def open_kernels(hooks: Hooks, setup: Setup) -> Kernels:
    opened = hooks.treadle_open(setup=setup)
    runtime = setup if opened is None else opened

    def compile_step(program: Program, weights: Mapping[str, Any], cache: Any) -> Step | None:
        step = hooks.treadle_compile(runtime=runtime, program=program, weights=weights, cache=cache)
        if step is not None:
            check_kernel("step", step, Step)
        return step

    kernels = Kernels(
        weights=hooks.treadle_weight_loader(runtime=runtime) or CanonicalWeights(),
        matmul=hooks.treadle_matmul(runtime=runtime) or matmul,
        cache=hooks.treadle_cache_ops(runtime=runtime) or PagedCache(),
        attention=hooks.treadle_attention(runtime=runtime) or attention,
        sampler=hooks.treadle_sampler(runtime=runtime) or draw_tokens,
        compile=compile_step,
    )
    check_kernel("weights", kernels.weights, WeightLoader)
    check_kernel("matmul", kernels.matmul, Matmul)
    check_kernel("cache", kernels.cache, CacheOps)
    check_kernel("attention", kernels.attention, AttentionKernel)
    check_kernel("sampler", kernels.sampler, Sampler)
    return kernels
