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
from treadle.reference.attention import PagedCache, attention
from treadle.reference.linear import CanonicalWeights, matmul
from treadle.reference.sampler import draw_tokens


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
    return Kernels(
        weights=hooks.treadle_weight_loader(runtime=runtime) or CanonicalWeights(),
        matmul=hooks.treadle_matmul(runtime=runtime) or matmul,
        cache=hooks.treadle_cache_ops(runtime=runtime) or PagedCache(),
        attention=hooks.treadle_attention(runtime=runtime) or attention,
        sampler=hooks.treadle_sampler(runtime=runtime) or draw_tokens,
        compile=lambda program, weights, cache: hooks.treadle_compile(
            runtime=runtime, program=program, weights=weights, cache=cache
        ),
    )
