"""Turns a program into one native step: fuses ops into matmuls and gives each value a buffer."""

from collections import Counter
from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from treadle.backend import (
    Add,
    Attention,
    Batch,
    CacheWrite,
    Embed,
    Gated,
    Linear,
    Op,
    Program,
    RmsNorm,
    Rotary,
    SelectRows,
    Split,
)
from treadle_cpu_native import _native


class CompiledStep:
    def __init__(self, runtime: _native.Runtime, step: _native.Step, vocabulary: int) -> None:
        self._runtime = runtime
        self._step = step
        # Kept from step to step, as fresh memory would cost a page fault for every 1,024 logits.
        self._logits = torch.empty(0, vocabulary, dtype=torch.float32)

    def __call__(self, batch: Batch) -> Tensor:
        rows = batch.logit_rows.shape[0]
        if rows > self._logits.shape[0]:
            self._logits = self._logits.new_empty(2 * rows, self._logits.shape[1])
        logits = self._logits[:rows]
        tokens = (batch.tokens, batch.positions, batch.slots)
        sequences = (batch.starts, batch.block_tables)
        self._step.run(self._runtime, *tokens, *sequences, batch.logit_rows, logits)
        return logits


def compile_program(
    runtime: _native.Runtime, program: Program, weights: Mapping[str, Any], cache: _native.KvCache
) -> CompiledStep | None:
    builder = _Builder(program, weights, cache)
    pending = list(reversed(program.ops))
    while pending:
        op = pending.pop()
        if isinstance(op, Linear):
            if builder.add_linear(op, pending[-1] if pending else None):
                pending.pop()
        elif not builder.add(op):
            return None
    return CompiledStep(runtime, builder.step, builder.logits().columns)


class _Builder:
    def __init__(
        self, program: Program, weights: Mapping[str, Any], cache: _native.KvCache
    ) -> None:
        self.step = _native.Step()
        self._weights = weights
        self._cache = cache
        self._logits_name = program.ops[-1].outputs[0]
        self._reads_left = Counter(name for op in program.ops for name in op.inputs)
        self._live: dict[str, _native.Value] = {}
        self._rotary_tables: dict[tuple[float, ...], _native.Value] = {}

    def logits(self) -> _native.Value:
        return self._live[self._logits_name]

    def add_linear(self, op: Linear, following: Op | None) -> bool:
        """Returns whether the following op was done within the matmul."""
        weight, (product,) = self._weights[op.weight], op.outputs
        x = self._live[op.inputs[0]]
        fused: Op | None = None
        gated, residual = False, None
        if following and product in following.inputs and self._reads_left[product] == 1:
            if isinstance(following, Gated) and weight.rows % (2 * _native.PANEL_ROWS) == 0:
                fused, gated = following, True
            elif isinstance(following, Add):
                (other,) = set(following.inputs) - {product}
                fused, residual = following, self._live[other]
        out = self._define(fused or op, weight.rows // 2 if gated else weight.rows, x.selected)
        bias = self._weights[op.bias].tolist() if op.bias else []
        self.step.linear(x, weight, bias, gated, residual, out)
        self._release(op.inputs + (fused.inputs if fused else ()))
        return fused is not None

    def add(self, op: Op) -> bool:
        """Returns False for an op that has no kernel."""
        match op, [self._live[name] for name in op.inputs]:
            case Embed(weight=name), []:
                weight = self._weights[name]
                self.step.embed(weight, self._define(op, weight.columns, selected=False))
            case RmsNorm(weight=name, epsilon=epsilon), [x]:
                self.step.rms_norm(x, self._weights[name].tolist(), epsilon, self._like(op, x))
            case Split(widths=widths), [x]:
                offset = x.offset
                for name, width in zip(op.outputs, widths, strict=True):
                    self._live[name] = _native.Value(x.buffer, x.stride, offset, width, x.selected)
                    offset += width
            case Rotary(frequencies=frequencies), [x]:
                self.step.rotary(x, self._rotary_table(frequencies), self._like(op, x))
            case CacheWrite(layer=layer), [keys, values]:
                self.step.write_cache(self._cache, layer, keys, values)
            case Attention(layer=layer, scale=scale, window=window), [x]:
                self.step.attention(self._cache, layer, scale, window or 0, x, self._like(op, x))
            case Gated(function="silu"), [x]:
                self.step.gated_silu(x, self._define(op, x.columns // 2, x.selected))
            case Add(), [a, b]:
                self.step.add(a, b, self._like(op, a))
            case SelectRows(), [x]:
                self.step.select_rows(x, self._define(op, x.columns, selected=True))
            case _:
                return False
        self._release(op.inputs)
        return True

    def _rotary_table(self, frequencies: tuple[float, ...]) -> _native.Value:
        if frequencies not in self._rotary_tables:
            width = 2 * len(frequencies)
            table = _native.Value(self._free_buffer(), width, 0, width, False)
            self.step.rotary_table(frequencies, table)
            self._rotary_tables[frequencies] = table
        return self._rotary_tables[frequencies]

    def _like(self, op: Op, x: _native.Value) -> _native.Value:
        return self._define(op, x.columns, x.selected)

    def _define(self, op: Op, columns: int, selected: bool) -> _native.Value:
        (name,) = op.outputs
        buffer = _native.LOGITS if name == self._logits_name else self._free_buffer()
        self._live[name] = _native.Value(buffer, columns, 0, columns, selected)
        return self._live[name]

    def _free_buffer(self) -> int:
        taken = {value.buffer for value in (*self._live.values(), *self._rotary_tables.values())}
        return next(buffer for buffer in count() if buffer not in taken)

    def _release(self, names: tuple[str, ...]) -> None:
        self._reads_left.subtract(names)
        for name in names:
            if self._reads_left[name] == 0:
                self._live.pop(name, None)
