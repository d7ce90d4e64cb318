"""Runs a program op by op: a backend's kernels for the large ops, PyTorch for the small ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import (
    Activation,
    Add,
    Attention,
    Batch,
    CacheWrite,
    Concat,
    Embed,
    EmbedPositions,
    Gated,
    LayerNorm,
    Linear,
    Op,
    Program,
    Reorder,
    RmsNorm,
    Rotary,
    Scale,
    SelectRows,
    SoftCap,
    Split,
)
from treadle.runtime.kernels import Kernels

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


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
            results = self.run_op(op, [values[name] for name in op.inputs], batch)
            values.update(zip(op.outputs, results, strict=True))
            for name in set(op.inputs):
                if self._last_reader[name] is op:
                    del values[name]
        return values[self._ops[-1].outputs[0]]

    def run_op(self, op: Op, inputs: list[Tensor], batch: Batch) -> Sequence[Tensor]:
        kernels, weights = self._kernels, self._weights
        match op, inputs:
            case Embed(weight=weight), []:
                return [kernels.weights.rows(weights[weight], batch.tokens)]
            case EmbedPositions(weight=weight, offset=offset), []:
                return [kernels.weights.rows(weights[weight], batch.positions + offset)]
            case RmsNorm(weight=weight, epsilon=epsilon), [x]:
                gain = weights[weight]
                runs = x.view(len(x), x.shape[1] // len(gain), len(gain))
                return [functional.rms_norm(runs, gain.shape, gain, epsilon).flatten(1)]
            case LayerNorm(weight=weight, bias=shift, epsilon=epsilon), [x]:
                shape = x.shape[1:]
                return [functional.layer_norm(x, shape, weights[weight], weights[shift], epsilon)]
            case Linear(weight=weight, bias=bias), [x]:
                product = kernels.matmul(x, weights[weight])
                return [product + weights[bias] if bias else product]
            case Split(widths=widths), [x]:
                return [part.contiguous() for part in torch.split(x, list(widths), dim=1)]
            case Concat(), parts:
                return [torch.cat(parts, dim=1)]
            case Reorder(columns=columns), [x]:
                return [x[:, list(columns)].contiguous()]
            case Rotary() as rotary, [x]:
                return [_rotate(x, batch.positions, rotary)]
            case CacheWrite(layer=layer), [keys, values]:
                kernels.cache.write(self._cache, layer, keys, values, batch.slots)
                return []
            case Attention() as attention, [x]:
                return [kernels.attention(self._cache, attention, x, batch)]
            case Activation(function=function), [x]:
                return [_FUNCTIONS[function](x)]
            case Gated(function=function), [x]:
                gate, up = x.chunk(2, dim=1)
                return [_FUNCTIONS[function](gate) * up]
            case Scale(factor=factor), [x]:
                return [x * factor]
            case SoftCap(limit=limit), [x]:
                return [limit * torch.tanh(x / limit)]
            case Add(), [a, b]:
                return [a + b]
            case SelectRows(), [x]:
                return [x[batch.logit_rows]]
        raise NotImplementedError(f"no {type(op).__name__} op takes {len(inputs)} inputs")


def _rotate(x: Tensor, positions: Tensor, op: Rotary) -> Tensor:
    angles = positions[:, None, None].float() * x.new_tensor(op.frequencies)
    cos, sin, half = angles.cos() * op.amplitude, angles.sin() * op.amplitude, len(op.frequencies)
    heads = x.view(len(x), -1, op.head_size)
    left, right, rest = heads.tensor_split([half, 2 * half], dim=2)
    return torch.cat([left * cos - right * sin, right * cos + left * sin, rest], dim=2).flatten(1)
