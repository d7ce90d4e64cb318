"""Weights kept in their canonical form, and multiplied in float32."""

import torch
from torch import Tensor

from treadle.backend import Weight

# Dequantized this many rows at a time, so that the head is never held in float32.
_ROWS = 1024


class CanonicalWeights:
    def load(self, weight: Weight) -> Weight:
        return weight

    def rows(self, loaded: Weight, indexes: Tensor) -> Tensor:
        return loaded.dequantize(indexes)


def matmul(activations: Tensor, weight: Weight) -> Tensor:
    runs = (slice(row, row + _ROWS) for row in range(0, weight.shape[0], _ROWS))
    return torch.cat([activations @ weight.dequantize(run).T for run in runs], dim=1)
