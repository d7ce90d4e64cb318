"""Runs a program op by op: a backend's kernels for the large ops, PyTorch for the small ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import (
    Add,
    Attention,
    Batch,
    CacheWrite,
    Embed,
    GatedSilu,
    Linear,
    Op,
    Program,
    RmsNorm,
    Rotary,
    SelectRows,
    Split,
)
from treadle.host.kernels import Kernels


class Interpreter:
    def __init__(
        self, kernels: Kernels, program: Program, weights: Mapping[str, Any], cache: Any
    ) -> None:
        self._kernels = kernels
        self._ops = program.ops
        self._weights = weights
        self._cache = cache
        self._last_reader = {name: op for op in program.ops for name in op.inputs}

    def __call__(self, batch: Batch) -> Tensor:
        values: dict[str, Tensor] = {}
        for op in self._ops:
            results = self._run(op, [values[name] for name in op.inputs], batch)
            values.update(zip(op.outputs, results, strict=True))
            for name in set(op.inputs):
                if self._last_reader[name] is op:
                    del values[name]
        return values[self._ops[-1].outputs[0]]

    def _run(self, op: Op, inputs: list[Tensor], batch: Batch) -> Sequence[Tensor]:
        kernels, weights = self._kernels, self._weights
        match op, inputs:
            case Embed(weight=weight), []:
                return [kernels.weights.rows(weights[weight], batch.tokens)]
            case RmsNorm(weight=weight, epsilon=epsilon), [x]:
                return [functional.rms_norm(x, x.shape[1:], weights[weight], epsilon)]
            case Linear(weight=weight, bias=bias), [x]:
                product = kernels.matmul(x, weights[weight])
                return [product + weights[bias] if bias else product]
            case Split(widths=widths), [x]:
                return [part.contiguous() for part in torch.split(x, list(widths), dim=1)]
            case Rotary(frequencies=frequencies), [x]:
                return [_rotate(x, batch.positions, frequencies)]
            case CacheWrite(layer=layer), [keys, values]:
                kernels.cache.write(self._cache, layer, keys, values, batch.slots)
                return []
            case Attention() as attention, [x]:
                return [kernels.attention(self._cache, attention, x, batch)]
            case GatedSilu(), [x]:
                gate, up = x.chunk(2, dim=1)
                return [functional.silu(gate) * up]
            case Add(), [a, b]:
                return [a + b]
            case SelectRows(), [x]:
                return [x[batch.logit_rows]]
        raise NotImplementedError(f"no {type(op).__name__} op takes {len(inputs)} inputs")


def _rotate(x: Tensor, positions: Tensor, frequencies: tuple[float, ...]) -> Tensor:
    angles = positions[:, None, None].float() * x.new_tensor(frequencies)
    cos, sin = angles.cos(), angles.sin()
    left, right = x.view(len(x), -1, 2, len(frequencies)).unbind(dim=2)
    return torch.stack([left * cos - right * sin, right * cos + left * sin], dim=2).flatten(1)
