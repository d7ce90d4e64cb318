"""The whole program as one inference request."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.backend import Attention, Batch, Program, Step
from treadle_openvino.cache import Cache
from treadle_openvino.library import ov
from treadle_openvino.paged_graph import PagedRequest
from treadle_openvino.runtime import Runtime
from treadle_openvino.translation import translate
from treadle_openvino.weights import PackedWeight

_log = logging.getLogger(__name__)
# Below this a model is not worth a file, and start-up tests would litter the cache.
_SMALLEST_CACHED_BYTES = 50_000_000


class CompiledStep:
    def __init__(self, compiled: Any, cache: Cache, borrowed: list[Tensor]) -> None:
        self.compiled = compiled
        self._request = PagedRequest(compiled, cache)
        self._borrowed = borrowed  # the memory that the graph's constants point into

    def __call__(self, batch: Batch) -> Tensor:
        logits = self._request(
            batch,
            tokens=batch.tokens.numpy(),
            positions=batch.positions.numpy(),
            logit_rows=batch.logit_rows.numpy(),
        )
        return torch.from_numpy(logits)


def compile_step(
    runtime: Runtime, program: Program, weights: Mapping[str, Any], cache: Cache
) -> Step | None:
    model = translate(program, weights, cache)
    if model is None:
        return None
    compile_model = partial(runtime.compile, model, KV_CACHE_PRECISION=cache.element_type)
    tensors = list(_tensors(weights))
    size = sum(tensor.nbytes for tensor in tensors)
    # OpenVINO 2026.4 exports PagedAttention for the CPU without its head sizes, and then refuses
    # to import it. Storing such a model would only cost time and disk.
    can_reload = not (runtime.is_cpu and any(isinstance(op, Attention) for op in program.ops))
    if can_reload and size >= _SMALLEST_CACHED_BYTES:
        settings = ov.get_version(), runtime.device, runtime.properties, cache.spec, program
        entry = runtime.disk_cache.entry(
            _digest(settings, tensors), size, lambda folder: compile_model(CACHE_DIR=str(folder))
        )
        if entry:
            _log.info("Compiled model: %s", entry)
            return CompiledStep(compile_model(CACHE_DIR=str(entry)), cache, tensors)
    return CompiledStep(compile_model(), cache, tensors)


def _tensors(weights: Mapping[str, PackedWeight | Tensor]) -> Iterator[Tensor]:
    for _, weight in sorted(weights.items()):
        parts = (weight.codes, weight.scales) if isinstance(weight, PackedWeight) else (weight,)
        yield from (part for part in parts if part is not None)


def _digest(settings: object, tensors: list[Tensor]) -> str:
    """Covers every byte of the weights. Within an entry, OpenVINO's own key covers the graph."""
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
