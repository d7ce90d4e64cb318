"""What is particular to the rot_int8 cache. The contract has the checks that all caches share."""

import pytest
import torch

from tests.support import backends
from treadle.backend import Attention, CacheSpec

TOKENS = 200


def attend(kernels, queries, keys, values, dtype="rot_int8", chunk=TOKENS):
    """One head, whose tokens come a chunk at a time."""
    spec = CacheSpec(layers=1, kv_heads=1, head_size=keys.shape[1], dtype=dtype)
    cache, op = kernels.cache.allocate(spec, 7), Attention(layer=0, scale=keys.shape[1] ** -0.5)
    results = []
    for first in range(0, TOKENS, chunk):
        own = slice(first, min(first + chunk, TOKENS))
        batch = backends.batch_of(32, ([0] * own.stop, first, range(7)))
        kernels.cache.write(cache, 0, keys[own], values[own], batch.slots)
        results.append(kernels.attention(cache, op, queries[own], batch))
    return torch.cat(results)


def relative_error(got, *given):
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double()[None] for x in given), is_causal=True
    )[0]
    return float((got - exact).norm() / exact.norm())


def in_steps(x, most, dither=0):
    scale = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-300) / most
    return (x / scale + dither).round() * scale, scale


@pytest.mark.parametrize("size", [32, 128, 512])
def test_the_kernel_loses_only_what_the_documented_rounding_does(with_byte_dots, size):
    given, rotation = torch.randn(3, TOKENS, size), torch.ones(1, 1).double()
    while len(rotation) < size:
        rotation = torch.kron(torch.tensor([[1, 1], [1, -1]]), rotation) / 2**0.5
    (queries, _), (keys, _), (values, scales) = (
        in_steps(x.double() @ rotation, 127) for x in given
    )
    hidden = torch.full((TOKENS, TOKENS), -torch.inf).triu(1)
    scaled = (queries @ keys.T * size**-0.5 + hidden).softmax(dim=1) * scales.T
    dither = (torch.arange(128) * 79 % 128 + 0.5) / 128 - 0.5
    parts = scaled.split(128, dim=1)
    weights = torch.cat([in_steps(x, 255, dither[: x.shape[1]])[0] for x in parts], dim=1)
    wanted = weights / scales.T @ values @ rotation
    # That rounding itself costs 0.01.
    assert (attend(with_byte_dots, *given) - wanted).norm() < 0.002 * wanted.norm()


@pytest.mark.parametrize("size", [64, 80, 128])
def test_huge_biases_do_not_drown_what_sets_keys_apart(with_byte_dots, size):
    """Qwen2.5's first layer adds hundreds to a few channels, which one byte cannot bear."""
    queries, keys, _ = given = torch.randn(3, TOKENS, size)
    keys[:, -8:] = keys[:, -8:] / 30 + 300 * torch.randn(8)
    queries[:, -8:] += 30 * torch.randn(8)
    rotated, *others = (
        relative_error(attend(with_byte_dots, *given, dtype=dtype), *given)
        for dtype in ("rot_int8", "float16", "int8")
    )
    assert rotated < min(others) / 4


@pytest.mark.parametrize("loudness", [1, 2, 4, 8, 12, 16, 32, 100])
def test_no_scores_error_passes_its_bound_however_large_the_heads(with_byte_dots, loudness):
    """Queries and keys are loud in different channels, so the true scores stay the same."""
    queries, keys, _ = given = torch.randn(3, TOKENS, 128)
    queries[:, :8], keys[:, :8] = queries[:, :8] * loudness, 0
    keys[:, 8:16], queries[:, 8:16] = keys[:, 8:16] * loudness, 0
    assert relative_error(attend(with_byte_dots, *given), *given) < 0.06


@pytest.mark.parametrize("lead", [0, 3, 5, 5.5, 6, 6.3, 7, 9, 14])
@pytest.mark.parametrize("heavy", [[0], [3, 70], [0, 130]])
def test_light_keys_keep_their_weight_beside_heavy_ones(with_byte_dots, heavy, lead):
    """Every value is the same, so whatever the weights, that value is the result."""
    queries, keys, values = torch.zeros(3, TOKENS, 64)
    queries[:, 0], keys[heavy, 0], values[:] = 8, lead, torch.randn(64)
    got = attend(with_byte_dots, queries, keys, values)
    assert ((got @ values[0]) / values[0].square().sum() - 1).abs().max() < 0.01


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_a_loud_neighbour_does_not_change_a_quiet_score(with_byte_dots, chunk):
    """Some of each tile's scores take their second bytes, and others do not."""
    given = torch.randn(3, TOKENS, 64) * (1.2 * torch.randn(3, TOKENS, 1)).exp()
    assert torch.equal(attend(with_byte_dots, *given, chunk=chunk), attend(with_byte_dots, *given))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("spoilt", range(3))
def test_a_value_that_is_not_finite_spoils_just_the_rows_that_see_it(with_byte_dots, spoilt, bad):
    given = torch.randn(3, TOKENS, 64)
    given[spoilt, 150, 5] = bad
    rows = attend(with_byte_dots, *given).isnan().any(dim=1).nonzero().flatten().tolist()
    assert rows == ([150] if spoilt == 0 else list(range(150, TOKENS)))


def test_a_tier_without_the_kernel_refuses_the_cache():
    with pytest.raises(ValueError, match="no kernel for the cache's type"):
        attend(backends.kernels("cpu_native", "portable"), *torch.randn(3, TOKENS, 64))


def test_the_reference_says_what_a_backend_needs_to_offer_the_cache():
    with pytest.raises(ValueError, match="own cache ops and attention"):
        attend(backends.kernels("reference"), *torch.randn(3, TOKENS, 64))
