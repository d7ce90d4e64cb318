"""Puts a model on a backend: weights, cache and the step that runs them."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from treadle.backend import CacheSpec, Device, Step
from treadle.config import EngineConfig, format_size
from treadle.contract.self_test import start_backend
from treadle.engine.cache.size import check_weights_fit, plan_cache
from treadle.messages import Limits
from treadle.models.families import read_layout
from treadle.models.loading import load_weights, open_checkpoint
from treadle.models.planning import bytes_by_format, separate_unlike_parts, warn_of_unused
from treadle.resources import choose_threads
from treadle.runtime.interpreter import Interpreter
from treadle.runtime.kernels import Kernels
from treadle.runtime.selection import device_names, load_plugins

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Model:
    device: Device
    kernels: Kernels
    step: Step
    cache: Any
    blocks: int
    limits: Limits
    backend: str
    weight_format: str
    cache_dtype: str


def load_model(config: EngineConfig, folder: Path, memory: int | None = None) -> Model:
    """`memory` is this engine's share, where several divide the machine."""
    checkpoint = open_checkpoint(folder, config.load_format)
    layout = read_layout(folder, checkpoint.names, config.max_model_len)
    warn_of_unused(checkpoint, layout)
    layout = separate_unlike_parts(checkpoint, layout, config.load_in_low_bit)
    sizes_as = partial(bytes_by_format, checkpoint, layout.weights)
    sizes = sizes_as(config.load_in_low_bit)
    threads, why_threads = (
        (config.threads, "set by --threads") if config.threads else choose_threads()
    )
    plugins = load_plugins(config.backend, config.backend_options)
    choice, kernels = start_backend(config, plugins, threads, formats=tuple(sizes))
    device = choice.device
    if memory is not None:
        device = replace(device, memory=min(memory, device.memory))

    spec = CacheSpec(
        layers=layout.layers,
        kv_heads=layout.kv_heads,
        head_size=layout.head_size,
        dtype=choice.cache_dtype,
    )
    size, weight_format = sum(sizes.values()), " and ".join(sizes)
    on_card = "cpu" not in device_names(device)
    check_weights_fit(config, device.memory, on_card, sizes_as)
    block_size, block_bytes = kernels.cache.block_size, kernels.cache.block_bytes(spec)
    plan = plan_cache(config, layout.context, device.memory, size, block_size, block_bytes, on_card)

    name = choice.plugin.name
    _log.info("Backend: %s on %s, tier %s (%s)", name, device.name, device.tier, choice.reason)
    _log.info("Threads: %d (%s)", threads, why_threads)
    _log.info(
        "Weights: %s, %s of the %s of free memory",
        *(weight_format, format_size(size), format_size(device.memory)),
    )
    _log.info(
        "KV cache: %s, %s for %d tokens (%s)",
        *(spec.dtype, format_size(plan.blocks * block_bytes), plan.blocks * block_size),
        plan.reason,
    )

    weights = load_weights(checkpoint, layout.weights, config.load_in_low_bit, kernels.weights)
    cache = kernels.cache.allocate(spec, plan.blocks)
    step = kernels.compile(layout.program, weights, cache)
    return Model(
        device=device,
        kernels=kernels,
        step=step or Interpreter(kernels, layout.program, weights, cache),
        cache=cache,
        blocks=plan.blocks,
        limits=Limits(plan.context, layout.vocab_size),
        backend=name,
        weight_format=weight_format,
        cache_dtype=spec.dtype,
    )
