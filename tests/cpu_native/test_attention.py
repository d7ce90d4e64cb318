from dataclasses import dataclass, replace

import pytest
import torch

from tests.support import backends
from treadle.backend import Attention, CacheSpec
from treadle.config import CACHE_DTYPES

LAYER = 1
BLOCKS = 96


@dataclass
class Case:
    """Sequences in scattered blocks of a cache that is otherwise full of NaN."""

    kernels: object
    spec: CacheSpec
    lengths: list
    heads: int

    def __post_init__(self):
        ops, spec = self.kernels.cache, self.spec
        random = torch.Generator().manual_seed(1)
        width = spec.kv_heads * spec.head_size
        self.cache = ops.allocate(spec, BLOCKS)
        stale = torch.full((BLOCKS * ops.block_size, width), torch.nan)
        ops.write(self.cache, LAYER, stale, stale, torch.arange(len(stale)).int())
        free = torch.randperm(BLOCKS, generator=random).tolist()
        self.blocks, self.queries = [], []
        for length in self.lengths:
            self.blocks.append([free.pop() for _ in range(-(-length // ops.block_size))])
            keys, values = torch.randn(2, length, width, generator=random)
            self.queries.append(torch.randn(length, self.heads * spec.head_size, generator=random))
            slots = backends.batch_of(ops.block_size, ([0] * length, 0, self.blocks[-1])).slots
            ops.write(self.cache, LAYER, keys, values, slots)

    def attend(self, spans, window=None):
        """`spans` are (sequence, first position, end)."""
        parts = (([0] * end, first, self.blocks[index]) for index, first, end in spans)
        batch = backends.batch_of(self.kernels.cache.block_size, *parts)
        queries = torch.cat([self.queries[index][first:end] for index, first, end in spans])
        op = Attention(layer=LAYER, scale=2 * self.spec.head_size**-0.5, window=window)
        return self.kernels.attention(self.cache, op, queries, batch)


def spec_of(dtype, kv_heads=2, head_size=64):
    return CacheSpec(layers=2, kv_heads=kv_heads, head_size=head_size, dtype=dtype)


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window"),
    [(2, 2, 16, None), (6, 2, 64, 50), (7, 1, 128, None), (13, 1, 80, 130), (2, 1, 6, 1)],
)
def test_mixed_prefill_and_decode_match_the_reference(
    native, reference, dtype, heads, kv_heads, head_size, window
):
    spans = [(0, 0, 1), (1, 0, 33), (2, 127, 128), (3, 128, 129), (4, 240, 300), (5, 391, 394)]
    spec, lengths = spec_of(dtype, kv_heads, head_size), [end for *_, end in spans]
    got, wanted = (Case(k, spec, lengths, heads).attend(spans, window) for k in (native, reference))
    # In int8, a value that falls between two codes may go to either.
    torch.testing.assert_close(got, wanted, rtol=0, atol=5e-3 if dtype == "int8" else 2e-5)


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
@pytest.mark.parametrize("window", [None, 140])
def test_a_row_is_the_same_in_prefill_and_decode_and_on_any_threads(tier, dtype, window):
    alone, crowd = (
        Case(backends.kernels("cpu_native", tier, threads), spec_of(dtype, 1, 32), [290], heads=3)
        for threads in (1, 9)
    )
    wanted = alone.attend([(0, 0, 290)], window)
    for size in (1, 3, 17, 100):
        spans = [(0, start, min(290, start + size)) for start in range(0, 290, size)]
        assert torch.equal(torch.cat([crowd.attend([span], window) for span in spans]), wanted)
        assert torch.equal(crowd.attend(spans, window), wanted)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_values_are_rounded_as_torch_rounds_them(native, dtype):
    values = torch.cat([torch.randn(448) * torch.logspace(-9, 4, 448), torch.zeros(64)])[None]
    values[0, -6:] = torch.tensor([65504, 65520, -1e6, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25])
    cache = native.cache.allocate(spec_of(dtype, 1, 512), 1)
    batch, zeros = backends.batch_of(32, ([0], 0, [0])), torch.zeros(1, 512)
    native.cache.write(cache, 0, zeros, values, batch.slots)
    got = native.attention(cache, Attention(layer=0, scale=1), zeros, batch)
    assert torch.equal(got, values.to(getattr(torch, dtype)).float())


@pytest.mark.parametrize("dtype", CACHE_DTYPES)
def test_a_copied_block_reads_like_its_source(native, reference, dtype):
    for kernels in (native, reference):
        case = Case(kernels, spec_of(dtype), [40], heads=2)
        wanted = case.attend([(0, 0, 40)])
        spare = min(set(range(BLOCKS)) - set(case.blocks[0]))
        kernels.cache.copy_block(case.cache, case.blocks[0][0], spare)
        case.blocks[0][0] = spare
        assert torch.equal(case.attend([(0, 0, 40)]), wanted)


def test_indexes_outside_the_cache_are_refused(native):
    cache, x = native.cache.allocate(spec_of("float16"), 2), torch.zeros(1, 128)
    batch, op = backends.batch_of(32, ([0], 0, [2])), Attention(layer=0, scale=1)
    with pytest.raises(ValueError, match="slots must be from 0 to 63"):
        native.cache.write(cache, 0, x, x, batch.slots)
    with pytest.raises(ValueError, match="block numbers must be from 0 to 1"):
        native.attention(cache, op, x, batch)
    with pytest.raises(ValueError, match="positions must be from 0 to 31"):
        native.attention(cache, op, x, replace(batch, positions=batch.positions + 32))
