"""Checks of attention and the cache ops. The layout is private: each is seen through the other."""

import torch

from treadle.contract.assertions import require, require_close, unchanged
from treadle.contract.filled_cache import FilledCache, Heads
from treadle.contract.inputs import Span
from treadle.runtime.kernels import Kernels

MIXED = [
    Span(0, 0, 1),
    Span(1, 0, 33),
    Span(2, 127, 128),
    Span(3, 128, 129),
    Span(4, 240, 300),
    Span(5, 391, 394),
]
HEADS_AND_WINDOWS = (
    (Heads(2, 2, 16), None),
    (Heads(6, 2, 64), 50),
    (Heads(7, 1, 128), None),
    (Heads(13, 1, 80), 130),
    (Heads(2, 1, 6), 1),
    (Heads(2, 1, 256), 70),
)
_USUAL = Heads(4, 2, 32)


def mixed_batch(kernels: Kernels, cache_dtype: str, heads: Heads, window: int | None) -> None:
    FilledCache(kernels, cache_dtype, heads, [span.end for span in MIXED]).verify(MIXED, window)


def decode_and_prefill(kernels: Kernels, cache_dtype: str, dtype: str) -> None:
    filled = FilledCache(kernels, cache_dtype, _USUAL, [70, 40])
    filled.verify([Span(1, 39, 40)], dtype=dtype)
    filled.verify([Span(1, 39, 40), Span(0, 0, 70)], dtype=dtype)


def block_boundaries(kernels: Kernels, cache_dtype: str) -> None:
    size = kernels.cache.block_size
    ends = [end for edge in (size, 2 * size) for end in (edge - 1, edge, edge + 1) if end]
    filled = FilledCache(kernels, cache_dtype, _USUAL, ends)
    for window in (None, size, size + 1):
        for new in (1, 2):
            filled.verify([Span(i, max(0, end - new), end) for i, end in enumerate(ends)], window)


def shared_blocks(kernels: Kernels, cache_dtype: str) -> None:
    shared = 2 * kernels.cache.block_size
    spans = [Span(0, shared + 4, shared + 5), Span(1, shared, shared + 9)]
    filled = FilledCache(kernels, cache_dtype, _USUAL, [span.end for span in spans])
    filled.pages.tables[1][:2] = filled.pages.tables[0][:2]
    for first, second in (*filled.keys, *filled.values):
        second[:shared] = first[:shared]
    filled.verify(spans)


def extreme_scores(kernels: Kernels, cache_dtype: str) -> None:
    """Scores in the hundreds overflow a softmax that does not subtract their maximum."""
    filled = FilledCache(kernels, cache_dtype, _USUAL, [150])
    filled.queries[0] *= 100
    for span in (Span(0, 149, 150), Span(0, 110, 150)):
        filled.verify([span], tolerance=1e-3)


def soft_cap(kernels: Kernels, cache_dtype: str, dtype: str) -> None:
    """The cap comes before the mask, and holds for scores far beyond it."""
    filled = FilledCache(kernels, cache_dtype, _USUAL, [150, 40])
    filled.soft_cap = 2.5
    filled.queries[0][140:145] *= 100
    filled.verify([Span(0, 149, 150)], dtype=dtype)
    for window in (None, 20):
        filled.verify([Span(1, 0, 40), Span(0, 130, 150)], window, dtype=dtype, tolerance=1e-4)


def written_slots(kernels: Kernels, cache_dtype: str, dtype: str) -> None:
    """Through a window of one, a token reads back just the value in its own slot."""
    spans = [Span(0, 0, kernels.cache.block_size + 3), Span(1, 0, 5)]
    filled = FilledCache(kernels, cache_dtype, _USUAL, [span.end for span in spans])
    for layer in (0, 1):
        filled.verify(spans, window=1, layer=layer, dtype=dtype)


def reused_blocks(kernels: Kernels, cache_dtype: str) -> None:
    """A short sequence grows, token by token, in blocks that a longer and louder one left."""
    length = kernels.cache.block_size + 2
    filled = FilledCache(kernels, cache_dtype, _USUAL, [length + 20, length])
    for louder, _ in (*filled.keys, *filled.values):
        louder *= 1000
    filled.write([Span(0, 0, length + 20)])
    filled.pages.tables[1] = filled.pages.tables[0]
    for position in range(length):
        filled.write([Span(1, position, position + 1)])
        if position in (2, length - 1):
            filled.verify([Span(1, 0, position + 1)])


def copied_block(kernels: Kernels, cache_dtype: str) -> None:
    spans = [Span(0, 0, kernels.cache.block_size + 8)]
    filled = FilledCache(kernels, cache_dtype, _USUAL, [spans[0].end])
    wanted = [filled.attend(spans, layer=layer) for layer in (0, 1)]
    source, target = filled.pages.tables[0][0], filled.pages.spare[0]
    kernels.cache.copy_block(filled.cache, source, target)
    kernels.cache.copy_block(filled.cache, target, target)
    for name, block in (("source", source), ("target", target)):
        filled.pages.tables[0][0] = block
        for layer in (0, 1):
            case = f"through the {name} in layer {layer}"
            require_close(filled.attend(spans, layer=layer), wanted[layer], 0, case)


def moved_blocks(kernels: Kernels, cache_dtype: str) -> None:
    """A sequence goes to other blocks of another cache, as it does after a restart."""
    if (transfer := kernels.transfer) is None:
        return
    require(isinstance(transfer.version(), str), "its version is not a str")
    spans = [Span(0, 0, 2 * kernels.cache.block_size)]
    filled = FilledCache(kernels, cache_dtype, _USUAL, [spans[0].end])
    wanted = [filled.attend(spans, layer=layer) for layer in (0, 1)]
    table, size = filled.pages.tables[0], kernels.cache.block_bytes(filled.spec)
    saved = [transfer.read(filled.cache, block) for block in table]
    for block in table:  # which must not change what was read
        kernels.cache.copy_block(filled.cache, filled.pages.spare[0], block)
    filled.cache = kernels.cache.allocate(filled.spec, 3)
    table[:] = 2, 1
    for block, data in zip(table, saved, strict=True):
        is_bytes = (data.dtype, data.shape) == (torch.uint8, (size,))
        require(is_bytes, f"it read {data.dtype} of {list(data.shape)}, not uint8 of [{size}]")
        with unchanged(data):
            transfer.write(filled.cache, block, data)
        data.zero_()  # nor may this change what was written
    for layer in (0, 1):
        require_close(filled.attend(spans, layer=layer), wanted[layer], 0, f"in layer {layer}")


def block_bytes(kernels: Kernels, cache_dtype: str) -> None:
    spec = FilledCache(kernels, cache_dtype, _USUAL, [1]).spec
    values = 2 * spec.layers * spec.kv_heads * spec.head_size * kernels.cache.block_size
    element: torch.dtype = getattr(torch, cache_dtype.removeprefix("rot_"))
    stated, least = kernels.cache.block_bytes(spec), values * element.itemsize
    require(stated >= least, f"it states {stated} bytes for a block that holds {least}")


def invariance(alone: Kernels, crowd: Kernels, cache_dtype: str) -> None:
    length = 290
    first, second = (FilledCache(k, cache_dtype, Heads(3, 1, 32), [length]) for k in (alone, crowd))
    for window, cap in ((None, None), (140, 2.5)):
        first.soft_cap = second.soft_cap = cap
        wanted = first.attend([Span(0, 0, length)], window)
        for size in (1, 3, 17, 100):
            spans = [Span(0, start, min(length, start + size)) for start in range(0, length, size)]
            apart = torch.cat([second.attend([span], window) for span in spans])
            require_close(apart, wanted, 0, f"in calls of {size} tokens")
            require_close(second.attend(spans, window), wanted, 0, f"in sequences of {size} tokens")
