"""Cuts a text into passages, and takes them through a program a few ops at a time.

So only a few weights need be in memory at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from treadle.backend import (
    Attention,
    Caches,
    CacheSpec,
    CacheWrite,
    GroupAttention,
    GroupWrite,
    Linear,
    Op,
    Program,
    Weight,
)
from treadle.checkpoints import folder
from treadle.checkpoints.checkpoint import Checkpoint
from treadle.errors import TreadleError
from treadle.models.layout import ModelLayout, WeightSource
from treadle.models.loading import read_values, read_weight
from treadle.models.planning import checked
from treadle.runtime.executable import lone_batch
from treadle.runtime.interpreter import Interpreter
from treadle.runtime.kernels import Kernels
from treadle.runtime.reference import (
    Cache,
    PagedCache,
)
from treadle.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 512
# A tokenizer needs some hundred bytes for each character, so a long text is given to it in pieces.
_PIECE = 1 << 18
Weights = Mapping[str, Weight | Tensor]
_CacheOp = CacheWrite | Attention | GroupWrite | GroupAttention


def read_text(path: Path) -> str:
    text = folder.read_text(path, if_missing="Give a file with some pages of text.")
    if not text.strip():
        raise TreadleError(f"{path} is empty. Give a file with some pages of text.")
    return text


def cut_passages(
    text: str, tokenizer: Tokenizer, layout: ModelLayout, most_tokens: int | None
) -> list[list[int]]:
    """If the text has more than `most_tokens`, passages are taken evenly from all of it."""
    # Each passage begins as a prompt would: some models are lost without their first token.
    marks = zip(tokenizer.encode(""), tokenizer.encode("a"), strict=False)
    opening = [mark for mark, _ in takewhile(lambda pair: pair[0] == pair[1], marks)]
    tokens: list[int] = []
    for start in range(0, len(text), _PIECE):
        tokens += tokenizer.encode(text[start : start + _PIECE])[len(opening) :]
    if max(tokens, default=0) >= layout.vocab_size:
        raise TreadleError(
            f"The text has token {max(tokens)}, and the model has only {layout.vocab_size}. "
            "Check that the tokenizer and the weights belong together."
        )
    length = min(PASSAGE_TOKENS, layout.context, most_tokens or PASSAGE_TOKENS)
    step = max(1, length - len(opening))
    starts = list(range(0, len(tokens), step))
    if most_tokens and (count := most_tokens // length) < len(starts):
        starts = [starts[i * len(starts) // count] for i in range(count)]
    passages = [opening + tokens[start : start + step] for start in starts]
    if not (passages := [passage for passage in passages if len(passage) > 1]):
        raise TreadleError("There are fewer than two tokens to read. Use more text.")
    return passages


def stages(layout: ModelLayout) -> Iterator[Sequence[Op]]:
    """The program, cut before each Linear."""
    ops = layout.program.ops
    cuts = [i for i, op in enumerate(ops) if isinstance(op, Linear)]
    for start, end in zip([0, *cuts], [*cuts, len(ops)], strict=True):
        yield ops[start:end]


def read_originals(checkpoint: Checkpoint, layout: ModelLayout, ops: Sequence[Op]) -> Weights:
    """The weights that these ops use, exactly as an unquantized checkpoint has them."""

    def read(source: WeightSource) -> Weight | Tensor:
        if len(source.shape) == 1:
            return torch.cat(list(read_values(checkpoint, source)))
        # The vocabulary's are by far the largest, so they are not widened.
        stored = checked(checkpoint, source, next(iter(source.parts)))
        return read_weight(checkpoint, source, stored.format if source.is_vocabulary else "fp32")

    names = {getattr(op, key, None) for op in ops for key in ("weight", "bias")}
    return {name: read(source) for name, source in layout.weights.items() if name in names}


def quantized_formats(checkpoint: Checkpoint, layout: ModelLayout) -> set[str]:
    """Those that the checkpoint already has. It also checks every weight's name and shape."""
    parts = (checked(checkpoint, s, name) for s in layout.weights.values() for name in s.parts)
    return {stored.format for stored in parts if stored.is_quantized}


class Passage:
    """Some tokens on their way through a model, in float32."""

    def __init__(self, layout: ModelLayout, tokens: Sequence[int]) -> None:
        ops, self._layout = layout.program.ops, layout
        self._last_reader = {name: op for op in ops for name in op.inputs}
        self._last_user = {op.layer: op for op in ops if isinstance(op, _CacheOp)}
        self._batch = lone_batch(tokens, PagedCache.block_size, groups=1)
        # Each layer has a cache of its own, until the last layer that shares it has run.
        self._caches: dict[int, Cache] = {}
        self.values: dict[str, Tensor] = {}

    def advance(self, ops: Sequence[Op], weights: Weights) -> None:
        # A passage starts from zeros and keeps no state, so there are no slots.
        states = torch.empty(0, self._layout.state_size)
        for op in ops:
            inputs, groups, alone = [self.values[name] for name in op.inputs], [], op
            if isinstance(op, _CacheOp):
                groups, alone = [self._cache_for(op)], replace(op, layer=0)
            caches = Caches(groups=tuple(groups), states=states)
            interpreter = Interpreter(Kernels(), Program(ops=(alone,)), weights, caches)
            results = interpreter.run_op(alone, inputs, self._batch)
            self.values.update(zip(op.outputs, results, strict=True))
            for name in set(op.inputs):
                if self._last_reader[name] is op:
                    del self.values[name]

    def _cache_for(self, op: _CacheOp) -> Cache:
        if op.layer not in self._caches:
            sizes = self._layout.kv_layers[op.layer]._asdict()
            spec = CacheSpec(layers=1, **sizes, dtype="float32")
            self._caches[op.layer] = PagedCache().allocate(spec, self._batch.block_tables.shape[1])
        is_last = self._last_user[op.layer] is op
        return self._caches.pop(op.layer) if is_last else self._caches[op.layer]
