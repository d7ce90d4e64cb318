"""Lays a step's slices out as the tensors that a backend takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.backend import Batch, GroupPages
from treadle.engine.scheduler import Slice


def make_batch(slices: Sequence[Slice], block_size: int) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    for part in slices:
        first = part.sequence.computed
        logit_rows += [len(tokens) + position - first for position in part.wanted]
        tokens += part.sequence.tokens[first : first + part.count]
        tokens += part.draft
        positions += range(first, part.end)
        starts.append(len(tokens))
    example = slices[0].sequence.cache
    groups = tuple(_pages(slices, group, block_size) for group in range(len(example.tables)))
    sources, targets = _states(slices) if example.targets else (None, None)
    return Batch(
        tokens=to_tensor(tokens),
        positions=to_tensor(positions),
        slots=groups[0].slots,
        starts=to_tensor(starts),
        block_tables=groups[0].block_tables,
        logit_rows=to_tensor(logit_rows),
        groups=groups if len(groups) > 1 else None,
        state_sources=sources,
        state_targets=targets,
    )


def _pages(slices: Sequence[Slice], group: int, size: int) -> GroupPages:
    tables = [part.sequence.cache.tables[group] for part in slices]
    slots = [
        table[position // size] * size + position % size
        for part, table in zip(slices, tables, strict=True)
        for position in range(part.sequence.computed, part.end)
    ]
    width = max(map(len, tables))
    padded = [table + [0] * (width - len(table)) for table in tables]
    return GroupPages(slots=to_tensor(slots), block_tables=to_tensor(padded))


def _states(slices: Sequence[Slice]) -> tuple[Tensor, Tensor]:
    targets = [
        part.sequence.cache.targets.get(position + 1, -1)
        for part in slices
        for position in range(part.sequence.computed, part.end)
    ]
    return to_tensor([part.sequence.cache.state for part in slices]), to_tensor(targets)


def to_tensor(values: list[Any], dtype: type[np.generic] = np.int32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))  # several times quicker than torch.tensor
