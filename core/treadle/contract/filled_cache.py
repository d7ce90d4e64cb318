"""A backend's cache with known contents, and what attention over them must give."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.backend import Attention, CacheSpec
from treadle.contract.assertions import ROUNDING, require_close, unchanged
from treadle.contract.inputs import Pages, Random, Span, gather, indexes
from treadle.runtime.kernels import Kernels

_LAYERS = 2
_FLOAT32_ERROR = 2e-5


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class FilledCache:
    """Sequences in scattered blocks. Every other slot holds NaN, as a reused block may."""

    def __init__(
        self, kernels: Kernels, cache_dtype: str, heads: Heads, lengths: Sequence[int]
    ) -> None:
        self._kernels, self._heads = kernels, heads
        self.spec = CacheSpec(
            layers=_LAYERS, kv_heads=heads.keys, head_size=heads.size, dtype=cache_dtype
        )
        self.pages = Pages(kernels.cache.block_size, lengths)
        self.cache = kernels.cache.allocate(self.spec, self.pages.blocks)
        self.scale = 2 * heads.size**-0.5
        self.soft_cap: float | None = None

        random, width = Random(), heads.keys * heads.size
        self.queries = [random.normal(n, heads.queries * heads.size) for n in lengths]
        self.keys = [[random.normal(n, width) for n in lengths] for _ in range(_LAYERS)]
        self.values = [[random.normal(n, width) for n in lengths] for _ in range(_LAYERS)]
        slots = indexes(range(self.pages.blocks * self.pages.block_size))
        stale = torch.full((len(slots), width), torch.nan, dtype=torch.float32)
        for layer in range(_LAYERS):
            kernels.cache.write(self.cache, layer, stale, stale, slots)
        self.write([Span(sequence, 0, length) for sequence, length in enumerate(lengths)])

    def write(self, spans: Sequence[Span]) -> None:
        slots = self.pages.batch(spans).slots
        for layer in range(_LAYERS):
            keys, values = gather(self.keys[layer], spans), gather(self.values[layer], spans)
            with unchanged(keys, values, slots):
                self._kernels.cache.write(self.cache, layer, keys, values, slots)

    def attend(self, spans: Sequence[Span], window: int | None = None, layer: int = 1) -> Tensor:
        op = Attention(layer=layer, scale=self.scale, window=window, soft_cap=self.soft_cap)
        queries, batch = gather(self.queries, spans), self.pages.batch(spans)
        with unchanged(queries, batch):
            return self._kernels.attention(self.cache, op, queries, batch)

    def verify(
        self,
        spans: Sequence[Span],
        window: int | None = None,
        layer: int = 1,
        dtype: str = "float32",
        tolerance: float = _FLOAT32_ERROR,
    ) -> None:
        def expect(stored_as: str) -> Tensor:
            return torch.cat([self._expect(span, window, layer, stored_as) for span in spans])

        wanted = expect("float16" if self.spec.dtype == "int16" else self.spec.dtype)
        if self.spec.dtype in ("int8", "int16", "rot_int8"):
            # How to quantize is the backend's affair, if it loses about as little as the reference
            # does in int8, or for int16 in float16. rot_int8 rounds queries and weights as well.
            rounded, wanted = wanted, expect("float32")
            tolerance += 2 * float((rounded - wanted).abs().max())
        case = f"with {self._heads}, window {window}, in layer {layer}"
        got = self.attend(spans, window, layer)
        require_close(got, wanted, tolerance + 8 * ROUNDING[dtype], case)

    def _expect(self, span: Span, window: int | None, layer: int, stored_as: str) -> Tensor:
        """In float64 and without pages, so that it judges the reference too."""
        heads = self._heads
        keys, values = (
            _round(
                entries[layer][span.sequence][: span.end].view(-1, heads.keys, heads.size),
                stored_as,
            )
            .double()
            .repeat_interleave(heads.queries // heads.keys, dim=1)
            for entries in (self.keys, self.values)
        )
        queries = gather(self.queries, [span]).double().view(-1, heads.queries, heads.size)
        if stored_as == "rot_int8":
            queries = _round(queries, stored_as)
        age = torch.arange(span.first, span.end)[:, None] - torch.arange(span.end)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * self.scale
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        scores = scores.masked_fill((age < 0) | (age >= (window or span.end)), -torch.inf)
        weights = scores.softmax(dim=-1)
        if stored_as == "rot_int8":
            weights = _round(weights, stored_as, most=255)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def _round(heads: Tensor, dtype: str, most: int = 127) -> Tensor:
    if not dtype.endswith("int8"):
        return heads.to(getattr(torch, dtype))
    scales = heads.abs().amax(dim=-1, keepdim=True) / most
    return (heads / scales).round() * scales
