from statistics import NormalDist

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from treadle import TreadleError
from treadle.backend import WEIGHT_FORMATS
from treadle.checkpoints.quantize import quantize
from treadle.checkpoints.safetensors import SafetensorsFiles
from treadle.config import FORMATS
from treadle.models.layout import WeightSource
from treadle.models.loading import read_weight

GGUF_KINDS = {
    "sym_int4": "Q4_0",
    "asym_int4": "Q4_1",
    "sym_int5": "Q5_0",
    "asym_int5": "Q5_1",
    "sym_int8": "Q8_0",
}


@pytest.fixture
def values():
    torch.manual_seed(0)
    values = (torch.randn(300, 256) * torch.logspace(-5, 2, 300)[:, None]).bfloat16().float()
    values[0] = 0
    values[3] = 0.25
    return values


@pytest.mark.parametrize(("format", "kind"), GGUF_KINDS.items())
def test_values_are_exactly_ggufs(values, format, kind):
    values[1, :4] = torch.tensor([-3, 3, 1.5, -1.5])  # opposite extremes tie
    values[2, :4] = torch.tensor([127, 0.5, -2.5, 1.5])  # halfway between codes
    kind = gguf.GGMLQuantizationType[kind]
    wanted = gguf.dequantize(gguf.quantize(values.numpy(), kind), kind)
    np.testing.assert_array_equal(quantize(values, format).dequantize().numpy(), wanted)


def test_a_short_last_group_has_its_own_scale():
    values = torch.cat([torch.full((1, 32), 8.0), torch.full((1, 3), 0.5)], dim=1)
    assert torch.equal(quantize(values, "sym_int4").dequantize(), values)


def test_a_short_last_group_has_its_own_offset():
    values = torch.cat([torch.full((1, 32), 8.0), torch.tensor([[100.0, 107, 115]])], dim=1)
    assert torch.equal(quantize(values, "asym_int4").dequantize(), values)


def test_nf4_has_the_quantiles_of_a_normal_distribution():
    # QLoRA's definition: eight steps above zero and seven below, out to this probability.
    end, quantile = 0.9677083, NormalDist().inv_cdf
    above = [quantile(p) for p in np.linspace(0.5, end, 9)]
    below = [-quantile(p) for p in np.linspace(end, 0.5, 8)[:-1]]
    wanted = np.array(below + above) / above[-1] * 127
    assert WEIGHT_FORMATS["nf4"].table == tuple(wanted.round())


def test_nf4_takes_the_nearest_level(values):
    groups = values[100:].view(-1, 32, 1)
    levels = (
        groups.abs().amax(dim=1, keepdim=True) / 127 * torch.tensor(WEIGHT_FORMATS["nf4"].table)
    )
    distances, weight = (groups - levels).abs(), quantize(values[100:], "nf4")
    taken = distances.gather(2, weight.codes.long().view(-1, 32, 1))
    assert (taken <= distances.amin(dim=2, keepdim=True) + 1e-6 * levels[..., -1:]).all()
    assert torch.equal(weight.scales.flatten(), (groups.abs().amax(dim=1) / 127).half().flatten())
    assert not quantize(values[:1], "nf4").dequantize().any()


@pytest.mark.parametrize(
    ("format", "fraction_bits", "least_exponent", "largest"),
    [("fp8_e5m2", 2, -14, 57344), ("fp8_e4m3", 3, -6, 448)],
)
def test_fp8_rounds_to_nearest_with_a_scale_for_each_row(
    values, format, fraction_bits, least_exponent, largest
):
    values = torch.cat([values[1:], values[-1:] * 1e6]).double()
    scales = values.abs().amax(dim=1, keepdim=True) / largest
    exponents = (values / scales).abs().log2().floor().clamp(min=least_exponent)
    steps = scales * 2 ** (exponents - fraction_bits)
    got = quantize(values.float(), format).dequantize()
    assert ((got - values).abs() <= 0.5001 * steps).all()
    torch.testing.assert_close(got / steps, (got / steps).round(), atol=1e-4, rtol=0)
    assert not quantize(torch.zeros(1, 8), format).dequantize().any()


@pytest.mark.parametrize("format", ["fp8_e5m2", "fp8_e4m3"])
def test_fp8_keeps_a_row_of_tiny_values_finite(format):
    values = torch.tensor([[1e-36, 0, -5e-37]])
    assert (quantize(values, format).dequantize() - values).abs().max() <= 1e-36


def test_fp16_is_numpys(values):
    np.testing.assert_array_equal(
        quantize(values, "fp16").dequantize().numpy(), values.numpy().astype(np.float16)
    )


@pytest.mark.parametrize(
    ("format", "value"),
    [("fp16", 7e4), ("sym_int4", 1e6), ("asym_int4", -7e4), ("nf4", 1e7)]
    + [(format, value) for format in FORMATS for value in (torch.nan, torch.inf)],
)
def test_a_value_that_the_format_cannot_hold_is_refused(tmp_path, format, value):
    values = torch.ones(4, 64)
    values[2, 40] = value
    save_file({"w": values}, tmp_path / "w.safetensors")
    checkpoint = SafetensorsFiles([tmp_path / "w.safetensors"])
    with pytest.raises(TreadleError, match=f"w holds NaN, or values too large for {format}"):
        read_weight(checkpoint, WeightSource({"w": (4, 64)}), format)
