"""What every reader of weight files offers."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torch import Tensor

from treadle.backend import Weight

FLOAT_FORMATS = ("fp16", "bf16", "fp32")
_VALUES_PER_RUN = 1 << 19


@dataclass(frozen=True, kw_only=True)
class Stored:
    """How a checkpoint holds one tensor."""

    file: Path
    shape: tuple[int, ...]
    format: str  # one of WEIGHT_FORMATS
    # Made for serving: a matrix has a row for each output, whatever the family's habit, and keeps
    # its format by default. All quantized tensors are.
    is_prepared: bool = False
    # Act-order: stored column i is the model's column `order[i]`.
    order: tuple[int, ...] | None = field(default=None, repr=False)

    @property
    def is_quantized(self) -> bool:
        return self.format not in FLOAT_FORMATS


class Checkpoint(Protocol):
    @property
    def names(self) -> Collection[str]:
        """As transformers would save them, whatever the files call them."""

    def stored(self, name: str) -> Stored: ...

    def read(self, name: str) -> Iterator[Tensor | Weight]:
        """Runs of rows: Weights if the tensor is quantized, and float32 tensors if not."""


def row_runs(shape: tuple[int, ...], multiple: int = 1) -> Iterator[slice]:
    """Short enough that what is made from one stays in the processor's cache."""
    step = max(1, _VALUES_PER_RUN // max(1, math.prod(shape[1:])) // multiple) * multiple
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
