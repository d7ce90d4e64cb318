import pytest
import torch

from treadle.checkpoints.quantize import quantize


def test_wrong_shapes_and_indexes_are_refused(native):
    loaded = native.weights.load(quantize(torch.randn(8, 64), "sym_int4"))
    with pytest.raises(ValueError, match="width is 32, not 64"):
        native.matmul(torch.zeros(1, 32), loaded)
    with pytest.raises(ValueError, match="token ids must be from 0 to 7"):
        native.weights.rows(loaded, torch.tensor([8], dtype=torch.int32))
    with pytest.raises(TypeError):
        native.matmul(torch.zeros(1, 64).bfloat16(), loaded)
