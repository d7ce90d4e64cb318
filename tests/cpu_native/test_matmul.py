import pytest
import torch

from tests.support import backends
from treadle.backend import Weight
from treadle.checkpoints.quantize import quantize
from treadle.config import FORMATS

# Both sides of every tier's tile sizes, of the switch to unpacking, and of the split into slices.
BATCHES = [*range(1, 20), 23, 24, 25, 31, 32, 33, 47, 48, 49, 64, 65, 191, 192, 193, 200]
SHAPES = [(1, 1), (31, 33), (64, 64), (70, 545), (33, 2100)]


def exact_activations(tokens, columns):
    """Values that int8 and bfloat16 hold exactly, so that only float32 rounding is left."""
    codes = torch.randint(-63, 64, (tokens, columns)).float()
    codes[:, 1::32] = 0
    codes[:, 0::32] = 127
    scales = 2.0 ** torch.randint(-3, 3, (tokens, columns // 32 + 1))
    return codes * scales.repeat_interleave(32, dim=1)[:, :columns]


def assert_close(got, x, weight, tolerance):
    """The error is judged against the size of the terms, which no cancellation shrinks."""
    values = weight.dequantize().double()
    bound = tolerance * (x.double().abs() @ values.abs().T)
    assert ((got - x.double() @ values.T).abs() <= bound).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_matches_float64_on_exact_activations(native, format, rows, columns):
    weight = quantize(torch.randn(rows, columns), format)
    x = exact_activations(21, columns)
    assert_close(native.matmul(x, native.weights.load(weight)), x, weight, 1e-6)


@pytest.mark.parametrize("format", FORMATS)
def test_rounds_ordinary_activations_finely(native, reference, format):
    weight, x = quantize(torch.randn(64, 256), format), torch.randn(20, 256)
    wanted = reference.matmul(x, weight)
    error = (native.matmul(x, native.weights.load(weight)) - wanted).norm() / wanted.norm()
    assert error < {"sym_int4": 0.006, "sym_int8": 0.008, "bf16": 0.002, "fp32": 1e-6}[format]


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_is_the_same_in_every_batch_and_on_any_threads(tier, format):
    weight, x = quantize(torch.randn(40, 545), format), torch.randn(max(BATCHES), 545)
    alone = backends.kernels("cpu_native", tier, threads=1)
    loaded = alone.weights.load(weight)
    wanted = torch.cat([alone.matmul(row[None], loaded) for row in x])
    crowd = backends.kernels("cpu_native", tier, threads=9)
    for tokens in BATCHES:
        assert torch.equal(crowd.matmul(x[:tokens], loaded), wanted[:tokens]), tokens


@pytest.mark.parametrize(("format", "low", "high"), [("sym_int4", -8, 7), ("sym_int8", -127, 127)])
@pytest.mark.parametrize("tokens", [1, 4, 20])
def test_extreme_codes_do_not_saturate(native, format, low, high, tokens):
    signs = torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    signs = signs.repeat(1, 16)
    codes = torch.where(signs > 0, high, low).to(torch.int8)
    weight = Weight(format=format, codes=codes, scales=torch.ones(4, 2).half())
    for pattern in signs:
        x = (pattern * 3e4).repeat(tokens, 1)
        assert_close(native.matmul(x, native.weights.load(weight)), x, weight, 0.008)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_activation_spoils_its_own_row_only(native, format, poison):
    x = torch.randn(3, 64)
    x[1, 37], x[2] = poison, 0
    got = native.matmul(x, native.weights.load(quantize(torch.randn(8, 64), format)))
    assert got.isfinite().sum(dim=1).tolist() == [8, 0, 8]
    assert not got[2].any()


@pytest.mark.parametrize("format", FORMATS)
def test_embedding_rows_are_the_dequantized_weight(native, format):
    sizes = torch.logspace(-6, 2, 70)[:, None]  # down to scales that are subnormal in float16
    weight = quantize(torch.randn(70, 45) * sizes, format)
    loaded, rows = native.weights.load(weight), torch.randperm(70).int()
    assert torch.equal(native.weights.rows(loaded, rows), weight.dequantize(rows))
    x = exact_activations(2, 45)
    assert_close(native.matmul(x, loaded), x, weight, 1e-6)


def test_wrong_shapes_and_indexes_are_refused(native):
    loaded = native.weights.load(quantize(torch.randn(8, 64), "sym_int4"))
    with pytest.raises(ValueError, match="width is 32, not 64"):
        native.matmul(torch.zeros(1, 32), loaded)
    with pytest.raises(ValueError, match="token ids must be from 0 to 7"):
        native.weights.rows(loaded, torch.tensor([8], dtype=torch.int32))
    with pytest.raises(TypeError):
        native.matmul(torch.zeros(1, 64).bfloat16(), loaded)
