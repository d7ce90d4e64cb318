"""The paged cache, and attention over it."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from treadle.backend import Attention, Batch, CacheSpec

_BLOCK_SIZE = 16


@dataclass(frozen=True, repr=False)
class Cache:
    entries: Tensor  # [layer, slot, key or value, head, head_size]
    scales: Tensor | None  # for int8: the same, with one scale in place of each head

    def read(self, layer: int, slots: Tensor) -> Tensor:
        entries = self.entries[layer, slots].float()
        return entries if self.scales is None else entries * self.scales[layer, slots]


class PagedCache:
    block_size = _BLOCK_SIZE

    def block_bytes(self, spec: CacheSpec) -> int:
        dtype: torch.dtype = getattr(torch, spec.dtype)
        head_bytes = spec.head_size * dtype.itemsize + (4 if dtype == torch.int8 else 0)
        return spec.layers * _BLOCK_SIZE * 2 * spec.kv_heads * head_bytes

    def allocate(self, spec: CacheSpec, blocks: int) -> Cache:
        heads = (spec.layers, blocks * _BLOCK_SIZE, 2, spec.kv_heads)
        entries = torch.empty(*heads, spec.head_size, dtype=getattr(torch, spec.dtype))
        return Cache(entries, torch.empty(*heads, 1) if spec.dtype == "int8" else None)

    def write(self, cache: Cache, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        entries = torch.stack([keys, values], dim=1).view(-1, *cache.entries.shape[2:])
        if cache.scales is not None:
            largest = entries.abs().amax(dim=-1, keepdim=True)
            cache.scales[layer, slots] = largest / 127
            entries = (entries * (127 / largest.clamp(min=1e-30))).round()
        cache.entries[layer, slots] = entries.to(cache.entries.dtype)

    def copy_block(self, cache: Cache, source: int, target: int) -> None:
        for tensor in (cache.entries, cache.scales):
            if tensor is not None:
                blocks = torch.unflatten(tensor, 1, (-1, _BLOCK_SIZE))
                blocks[:, target] = blocks[:, source].clone()


def attention(cache: Cache, op: Attention, queries: Tensor, batch: Batch) -> Tensor:
    kv_heads, head_size = cache.entries.shape[-2:]
    results = []
    for table, (start, end) in zip(batch.block_tables, pairwise(batch.starts), strict=True):
        positions = batch.positions[start:end, None]
        seen = torch.arange(int(positions[-1]) + 1)
        slots = table[seen // _BLOCK_SIZE] * _BLOCK_SIZE + seen % _BLOCK_SIZE
        keys, values = cache.read(op.layer, slots).unbind(dim=1)
        hidden = (seen > positions) | (seen <= positions - (op.window or len(seen)))
        grouped = torch.unflatten(queries[start:end], 1, (kv_heads, -1, head_size))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * op.scale
        if op.soft_cap:
            scores = op.soft_cap * torch.tanh(scores / op.soft_cap)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=-1)
        results.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
    return torch.cat(results)
