from dataclasses import replace

import pytest
import torch

from tests.support import backends
from treadle.backend import Attention, CacheSpec
from treadle.contract.attention import HEADS_AND_WINDOWS, MIXED
from treadle.contract.filled_cache import FilledCache


def spec_of(dtype, kv_heads=2, head_size=64):
    return CacheSpec(layers=2, kv_heads=kv_heads, head_size=head_size, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_values_are_rounded_as_torch_rounds_them(native, dtype):
    values = torch.cat([torch.randn(448) * torch.logspace(-9, 4, 448), torch.zeros(64)])[None]
    values[0, -6:] = torch.tensor([65504, 65520, -1e6, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25])
    cache = native.cache.allocate(spec_of(dtype, 1, 512), 1)
    batch, zeros = backends.batch_of(32, ([0], 0, [0])), torch.zeros(1, 512)
    native.cache.write(cache, 0, zeros, values, batch.slots)
    got = native.attention(cache, Attention(layer=0, scale=1), zeros, batch)
    assert torch.equal(got, values.to(getattr(torch, dtype)).float())


def test_indexes_outside_the_cache_are_refused(native):
    cache, x = native.cache.allocate(spec_of("float16"), 2), torch.zeros(1, 128)
    batch, op = backends.batch_of(32, ([0], 0, [2])), Attention(layer=0, scale=1)
    with pytest.raises(ValueError, match="slots must be from 0 to 63"):
        native.cache.write(cache, 0, x, x, batch.slots)
    with pytest.raises(ValueError, match="block numbers must be from 0 to 1"):
        native.attention(cache, op, x, batch)
    with pytest.raises(ValueError, match="positions must be from 0 to 31"):
        native.attention(cache, op, x, replace(batch, positions=batch.positions + 32))


@pytest.mark.parametrize(("heads", "window"), HEADS_AND_WINDOWS)
def test_the_int8_cache_is_quantized_as_the_references_is(native, reference, heads, window):
    """The contract leaves the method open, and so allows more."""
    got, wanted = (
        FilledCache(kernels, "int8", heads, [span.end for span in MIXED]).attend(MIXED, window)
        for kernels in (native, reference)
    )
    # A value that falls between two codes may go to either.
    torch.testing.assert_close(got, wanted, rtol=0, atol=5e-3)


@pytest.mark.parametrize("shape", ["level", "one channel", "every channel"])
def test_no_sum_overflows_in_the_int16_cache(native, shape):
    """Queries equal the keys, and all the values have one sign, so that nothing cancels."""
    tokens, size = 128, 512
    row = {"level": 1.0, "one channel": torch.eye(size)[0], "every channel": torch.randn(size)}
    x = (torch.ones(tokens, size) * row[shape]).contiguous()
    x[-1] *= -1  # had the others' scores wrapped round, this one would win
    batch = backends.batch_of(32, ([0] * tokens, 0, [0, 1, 2, 3]))
    cache = native.cache.allocate(spec_of("int16", 1, size), 4)
    native.cache.write(cache, 0, x, x, batch.slots)
    got = native.attention(cache, Attention(layer=0, scale=20), x[:1].repeat(tokens, 1), batch)
    torch.testing.assert_close(got, x[:1].expand(tokens, -1), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("spoilt", range(3))
def test_rounding_to_integers_hides_no_nan(native, dtype, spoilt):
    queries, keys, values = parts = torch.randn(3, 2, 128)
    parts[spoilt, 1, 5] = torch.nan
    batch, cache = backends.batch_of(32, ([0, 0], 0, [0])), native.cache.allocate(spec_of(dtype), 1)
    native.cache.write(cache, 0, keys, values, batch.slots)
    got = native.attention(cache, Attention(layer=0, scale=0.1), queries, batch)
    assert got.isnan().view(4, 64).any(dim=1).tolist() == [False, False, True, False]
