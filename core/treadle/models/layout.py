"""What a family produces: a program, and where each of its weights is in a checkpoint."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.backend import Op, Program


@dataclass(frozen=True)
class WeightSource:
    """Checkpoint tensors, by name and shape, to be stacked row on row."""

    parts: dict[str, tuple[int, ...]]
    is_vocabulary: bool = False  # the embedding and the head suffer most from few bits
    is_transposed: bool = False  # stored as [columns, rows]; `parts` has the shapes after turning
    shift: float = 0  # added to each stored value

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class KvLayer(NamedTuple):
    """What one layer keeps of each token."""

    kv_heads: int
    head_size: int


@dataclass(frozen=True, kw_only=True)
class ModelLayout:
    program: Program
    weights: dict[str, WeightSource]
    vocab_size: int
    context: int
    # By the `layer` of the program's cache ops, which all use group 0 until the model is loaded.
    kv_layers: tuple[KvLayer, ...]
    state_size: int = 0  # the floats that the recurrent ops keep for one sequence


class ProgramBuilder:
    """Names each op's outputs, so that a family reads like the forward pass that it is."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self.weights: dict[str, WeightSource] = {}

    def __call__(self, op: Op, *inputs: str) -> str:
        return self.emit(op, inputs, outputs=1)[0]

    def emit(self, op: Op, inputs: tuple[str, ...], outputs: int) -> tuple[str, ...]:
        names = tuple(f"{type(op).__name__}.{len(self._ops)}.{i}" for i in range(outputs))
        self._ops.append(replace(op, inputs=inputs, outputs=names))
        return names

    def weight(
        self,
        parts: dict[str, tuple[int, ...]],
        is_vocabulary: bool = False,
        is_transposed: bool = False,
        shift: float = 0,
    ) -> str:
        name = "+".join(parts)
        self.weights[name] = WeightSource(parts, is_vocabulary, is_transposed, shift)
        return name

    def program(self) -> Program:
        return Program(ops=tuple(self._ops))
