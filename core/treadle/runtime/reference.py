"""The `reference` backend: plain PyTorch, for checking the others and for filling their gaps.

It needs no hook for its kernels, since the core already uses them wherever a backend has none.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backend import (
    ALL_FORMATS,
    CONTRACT_VERSION,
    Attention,
    Batch,
    BlockTransfer,
    CacheSpec,
    Device,
    Draws,
    Probe,
    Weight,
    available_memory,
    hookimpl,
)
from treadle.config import CACHE_DTYPES

# Dequantized this many rows at a time, so that the head is never held in float32.
_ROWS = 1024
_BLOCK_SIZE = 16


@hookimpl
def treadle_block_transfer() -> BlockTransfer:
    return BlockBytes()


@hookimpl
def treadle_probe() -> Probe:
    device = Device(
        name="cpu",
        tier="torch",
        score=1,
        memory=available_memory(),
        formats=tuple(ALL_FORMATS),
        cache_dtypes=CACHE_DTYPES,
    )
    return Probe(contract_version=CONTRACT_VERSION, devices=(device,))


class CanonicalWeights:
    def load(self, weight: Weight) -> Weight:
        return weight

    def rows(self, loaded: Weight, indexes: Tensor) -> Tensor:
        return loaded.dequantize(indexes)


def matmul(activations: Tensor, weight: Weight) -> Tensor:
    runs = (slice(row, row + _ROWS) for row in range(0, weight.shape[0], _ROWS))
    return torch.cat([activations @ weight.dequantize(run).T for run in runs], dim=1)


@dataclass(frozen=True, repr=False)
class Cache:
    entries: Tensor  # [layer, slot, key or value, head, head_size]
    scales: Tensor | None  # for integers: the same, with one scale in place of each head

    def read(self, layer: int, slots: Tensor) -> Tensor:
        entries = self.entries[layer, slots].float()
        return entries if self.scales is None else entries * self.scales[layer, slots]

    def block(self, number: int) -> list[Tensor]:
        """Its part of each tensor, not copied."""
        tensors = (tensor for tensor in (self.entries, self.scales) if tensor is not None)
        return [tensor.narrow(1, number * _BLOCK_SIZE, _BLOCK_SIZE) for tensor in tensors]


def _element_type(spec: CacheSpec) -> torch.dtype:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(
            f"the reference cache cannot hold {spec.dtype}: "
            "a backend that offers it must have its own cache ops and attention"
        )
    return dtype


class PagedCache:
    block_size = _BLOCK_SIZE

    def block_bytes(self, spec: CacheSpec) -> int:
        dtype = _element_type(spec)
        head_bytes = spec.head_size * dtype.itemsize + (0 if dtype.is_floating_point else 4)
        return spec.layers * _BLOCK_SIZE * 2 * spec.kv_heads * head_bytes

    def allocate(self, spec: CacheSpec, blocks: int) -> Cache:
        heads = (spec.layers, blocks * _BLOCK_SIZE, 2, spec.kv_heads)
        entries = torch.empty(*heads, spec.head_size, dtype=_element_type(spec))
        return Cache(entries, None if entries.is_floating_point() else torch.empty(*heads, 1))

    def write(self, cache: Cache, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        entries = torch.stack([keys, values], dim=1).view(-1, *cache.entries.shape[2:])
        if cache.scales is not None:
            largest = entries.abs().amax(dim=-1, keepdim=True)
            most = torch.iinfo(cache.entries.dtype).max
            cache.scales[layer, slots] = largest / most
            entries = (entries * (most / largest.clamp(min=1e-30))).round()
        cache.entries[layer, slots] = entries.to(cache.entries.dtype)

    def copy_block(self, cache: Cache, source: int, target: int) -> None:
        for old, new in zip(cache.block(target), cache.block(source), strict=True):
            old.copy_(new)


@dataclass(frozen=True)
class BlockBytes:
    others: BlockTransfer | None = None  # of a backend whose other kernels fill this cache

    def version(self) -> str:
        return f"{torch.__version__} {self.others.version() if self.others else ''}"

    def read(self, cache: Cache, block: int) -> Tensor:
        return torch.cat([part.flatten().view(torch.uint8) for part in cache.block(block)])

    def write(self, cache: Cache, block: int, data: Tensor) -> None:
        parts = cache.block(block)
        pieces = torch.split(data, [part.nbytes for part in parts])
        for part, own in zip(parts, pieces, strict=True):
            part.copy_(own.view(part.dtype).view(part.shape))


def attention(
    cache: Cache, op: Attention, queries: Tensor, batch: Batch, sinks: Tensor | None = None
) -> Tensor:
    kv_heads, head_size = cache.entries.shape[-2:]
    results = []
    for table, (start, end) in zip(batch.block_tables, pairwise(batch.starts), strict=True):
        positions = batch.positions[start:end, None]
        window = op.window or int(positions[-1]) + 1
        seen = torch.arange(max(0, int(positions[0]) + 1 - window), int(positions[-1]) + 1)
        slots = table[seen // _BLOCK_SIZE] * _BLOCK_SIZE + seen % _BLOCK_SIZE
        keys, values = cache.read(op.layer, slots).unbind(dim=1)
        grouped = torch.unflatten(queries[start:end], 1, (kv_heads, -1, head_size))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * op.scale
        if op.soft_cap:
            scores = op.soft_cap * torch.tanh(scores / op.soft_cap)
        scores = scores.masked_fill((seen > positions) | (seen <= positions - window), -torch.inf)
        if sinks is not None:
            more = sinks.view(kv_heads, -1, 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, more], dim=3)
        weights = scores.softmax(dim=-1)[..., : len(seen)]
        results.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
    return torch.cat(results)


def draw_tokens(logits: Tensor, draws: Draws) -> Tensor:
    columns = draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.uniform
    rows = zip(logits.numpy(), *(column.tolist() for column in columns), strict=True)
    return torch.tensor([_draw(*row) for row in rows], dtype=torch.int32)


def _largest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """In order of id, with any that tie for the last place."""
    # Each of `count` runs has a maximum, so the largest all reach the least of these.
    floor = logits[: len(logits) // count * count].reshape(count, -1).max(axis=1).min()
    near = np.flatnonzero(logits >= floor)
    largest: NDArray[np.intp] = near[logits[near] >= np.partition(logits[near], -count)[-count]]
    return largest


def _draw(
    logits: NDArray[np.float32],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    uniform: float,
) -> int:
    best = int(logits.argmax())  # a NaN counts as the largest
    if not np.isfinite(logits[best]):
        return -1
    if temperature == 0:
        return best
    tokens = _largest(logits, top_k) if 0 < top_k < len(logits) else np.arange(len(logits))
    weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / temperature)
    weights[weights < min_p] = 0
    if top_p < 1:
        descending = np.sort(weights)[::-1]
        held = descending.cumsum()
        weights[weights < descending[held.searchsorted(top_p * held[-1])]] = 0
    passed = weights.cumsum()
    return int(tokens[passed.searchsorted(uniform * passed[-1], side="right")])
