"""Takes passages through a program a few ops at a time, so that few weights need be in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from treadle.backend import (
    Attention,
    Caches,
    CacheSpec,
    CacheWrite,
    Experts,
    GroupAttention,
    GroupWrite,
    Linear,
    Op,
    Program,
    Weight,
)
from treadle.checkpoints.checkpoint import Checkpoint
from treadle.models.layout import ModelLayout
from treadle.models.loading import read_values, read_weight
from treadle.models.planning import checked
from treadle.runtime import reference, reference_ops
from treadle.runtime.executable import lone_batch
from treadle.runtime.interpreter import Interpreter
from treadle.runtime.kernels import Kernels

Weights = Mapping[str, Any]  # a Weight for a matrix, and a tensor for a vector
_CacheOp = CacheWrite | Attention | GroupWrite | GroupAttention
# gpt-oss was trained and published in this format, so it has no more exact original.
_TRAINED_FORMATS = ("mxfp4",)


def stages(layout: ModelLayout) -> list[Sequence[Op]]:
    """The program, cut before each Linear and on both sides of each Experts."""
    ops = layout.program.ops
    cuts = {i for i, op in enumerate(ops) if isinstance(op, Linear | Experts)}
    cuts |= {i + 1 for i, op in enumerate(ops) if isinstance(op, Experts)}
    return [ops[start:end] for start, end in pairwise(sorted({0, *cuts, len(ops)}))]


def quantized_formats(checkpoint: Checkpoint, layout: ModelLayout) -> set[str]:
    """Those that it was rounded to after training. This checks every name and shape too."""
    parts = (checked(checkpoint, s, name) for s in layout.weights.values() for name in s.parts)
    return {stored.format for stored in parts if stored.is_quantized} - set(_TRAINED_FORMATS)


class Originals(Weights):
    """A model's weights exactly as its checkpoint has them, read whenever one is asked for."""

    def __init__(self, checkpoint: Checkpoint, layout: ModelLayout) -> None:
        self._checkpoint, self._sources = checkpoint, layout.weights

    def __getitem__(self, name: str) -> Any:
        checkpoint, source = self._checkpoint, self._sources[name]
        if source.is_vocabulary:  # these are by far the largest, so they are not widened
            stored = checked(checkpoint, source, next(iter(source.parts)))
            return read_weight(checkpoint, source, stored.format)
        values = torch.cat(list(read_values(checkpoint, source)))
        return values if values.dim() == 1 else Weight(format="fp32", codes=values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def of(self, ops: Sequence[Op]) -> Weights:
        """Read once, for all the passages. Experts are too many to hold, and are read in turn."""
        if isinstance(ops[0], Experts):
            return self
        names = (value for op in ops for value in vars(op).values() if isinstance(value, str))
        return {name: self[name] for name in names if name in self._sources}


class Passage:
    """Some tokens on their way through a model, in float32."""

    def __init__(self, layout: ModelLayout, tokens: Sequence[int]) -> None:
        ops, self._layout = layout.program.ops, layout
        self._last_reader = {name: op for op in ops for name in op.inputs}
        self._last_user = {op.layer: op for op in ops if isinstance(op, _CacheOp)}
        self._batch = lone_batch(tokens, reference.PagedCache.block_size, groups=1)
        # Each layer has a cache of its own, until the last layer that shares it has run.
        self._caches: dict[int, reference.Cache] = {}
        self.values: dict[str, Tensor] = {}

    def run(self, op: Op, weights: Weights) -> None:
        groups, alone = [], op
        if isinstance(op, _CacheOp):
            groups, alone = [self._cache_for(op)], replace(op, layer=0)
        # A passage starts from zeros and keeps no state, so there are no slots.
        caches = Caches(groups=tuple(groups), states=torch.empty(0, self._layout.state_size))
        interpreter = Interpreter(Kernels(), Program(ops=(alone,)), weights, caches)
        inputs = [self.values[name] for name in op.inputs]
        self.record(op, interpreter.run_op(alone, inputs, self._batch))

    def record(self, op: Op, results: Sequence[Tensor]) -> None:
        self.values.update(zip(op.outputs, results, strict=True))
        for name in set(op.inputs):
            if self._last_reader[name] is op:
                del self.values[name]

    def _cache_for(self, op: _CacheOp) -> reference.Cache:
        if op.layer not in self._caches:
            sizes = self._layout.kv_layers[op.layer]._asdict()
            spec, blocks = CacheSpec(layers=1, **sizes, dtype="float32"), self._batch.block_tables
            self._caches[op.layer] = reference.PagedCache().allocate(spec, blocks.shape[1])
        is_last = self._last_user[op.layer] is op
        return self._caches.pop(op.layer) if is_last else self._caches[op.layer]


def advance(passages: Sequence[Passage], stage: Sequence[Op], weights: Weights) -> None:
    for op in stage:
        if isinstance(op, Experts):  # on all the passages at once, so that each is read once
            x, routes = joined_inputs(passages, op)
            share_out(passages, op, reference_ops.experts(op, x, routes, weights, reference.matmul))
        else:
            for passage in passages:
                passage.run(op, weights)


def joined_inputs(passages: Sequence[Passage], op: Op) -> list[Tensor]:
    return [torch.cat([passage.values[name] for passage in passages]) for name in op.inputs]


def share_out(passages: Sequence[Passage], op: Op, joined_result: Tensor) -> None:
    lengths = [len(passage.values[op.inputs[0]]) for passage in passages]
    for passage, result in zip(passages, torch.split(joined_result, lengths), strict=True):
        passage.record(op, [result])
