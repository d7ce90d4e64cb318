import gguf
import numpy as np
import pytest
import torch

from treadle.checkpoints.quantize import quantize


@pytest.mark.parametrize(("format", "kind"), [("sym_int4", "Q4_0"), ("sym_int8", "Q8_0")])
def test_values_are_exactly_ggufs(format, kind):
    torch.manual_seed(0)
    values = (torch.randn(300, 256) * torch.logspace(-5, 2, 300)[:, None]).bfloat16().float()
    values[0] = 0
    values[1, :4] = torch.tensor([-3, 3, 1.5, -1.5])  # opposite extremes tie
    values[2, :4] = torch.tensor([127, 0.5, -2.5, 1.5])  # halfway between codes
    kind = gguf.GGMLQuantizationType[kind]
    wanted = gguf.dequantize(gguf.quantize(values.numpy(), kind), kind)
    np.testing.assert_array_equal(quantize(values, format).dequantize().numpy(), wanted)


def test_a_short_last_group_has_its_own_scale():
    values = torch.cat([torch.full((1, 32), 8.0), torch.full((1, 3), 0.5)], dim=1)
    assert torch.equal(quantize(values, "sym_int4").dequantize(), values)
