"""Repeatable inputs for kernels. PyTorch's global generator is left alone."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.backend import GROUP_SIZE, Batch


class Random:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(1)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, dtype=torch.float64)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self._generator, dtype=torch.int32)

    def order(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()

    def exact_activations(self, tokens: int, columns: int) -> Tensor:
        """Values that int8 and bfloat16 hold exactly, so that rounding them costs nothing.

        No pair of neighbours sums past 127, and no value stands out from its row: a backend may
        choose its scales by either.
        """
        signs = 2.0 * self.integers(0, 1, tokens, columns // 2 + 1) - 1
        opposite = -signs * self.integers(0, 127, *signs.shape)
        codes = torch.stack([127 * signs, opposite], dim=2).flatten(1)[:, :columns]
        scales = self.integers(-1, 1, tokens, columns // GROUP_SIZE + 1).float().exp2()
        return codes * scales.repeat_interleave(GROUP_SIZE, dim=1)[:, :columns]


class Span(NamedTuple):
    """The positions from `first` up to `end` of one sequence."""

    sequence: int
    first: int
    end: int


def indexes(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def gather(sequences: Sequence[Tensor], spans: Iterable[Span]) -> Tensor:
    return torch.cat([sequences[sequence][first:end] for sequence, first, end in spans])


class Pages:
    """Block tables for sequences of these lengths, scattered over a cache with blocks to spare."""

    def __init__(self, block_size: int, lengths: Sequence[int]) -> None:
        self.block_size = block_size
        counts = [-(-length // block_size) for length in lengths]
        self.blocks = sum(counts) + 3
        self.spare = Random().order(self.blocks)
        self.tables = [[self.spare.pop() for _ in range(count)] for count in counts]

    def batch(self, spans: Sequence[Span], tokens: Tensor | None = None) -> Batch:
        size = self.block_size
        places = [(span.sequence, p) for span in spans for p in range(span.first, span.end)]
        tables = [self.tables[span.sequence][: -(-span.end // size)] for span in spans]
        width = max(map(len, tables))
        return Batch(
            tokens=indexes([0] * len(places)) if tokens is None else tokens,
            positions=indexes(position for _, position in places),
            slots=indexes(self.tables[s][p // size] * size + p % size for s, p in places),
            starts=indexes(accumulate((span.end - span.first for span in spans), initial=0)),
            block_tables=torch.stack([indexes(t + [0] * (width - len(t))) for t in tables]),
            logit_rows=indexes(range(len(places))),
        )
