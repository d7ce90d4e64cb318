"""Lays a step's slices out as the tensors that a backend takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.backend import Batch
from treadle.engine.scheduler import Slice


def make_batch(slices: Iterable[Slice], block_size: int) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    starts, tables = [0], []
    for part in slices:
        sequence = part.sequence
        first, blocks = sequence.computed, sequence.blocks
        span = range(first, part.end)
        logit_rows += [len(tokens) + position - first for position in part.wanted]
        tokens += sequence.tokens[first : first + part.count]
        tokens += part.draft
        positions += span
        slots += [blocks[p // block_size] * block_size + p % block_size for p in span]
        starts.append(len(tokens))
        tables.append(blocks)
    width = max(map(len, tables))
    return Batch(
        tokens=to_tensor(tokens),
        positions=to_tensor(positions),
        slots=to_tensor(slots),
        starts=to_tensor(starts),
        block_tables=to_tensor([table + [0] * (width - len(table)) for table in tables]),
        logit_rows=to_tensor(logit_rows),
    )


def to_tensor(values: list[Any], dtype: type[np.generic] = np.int32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))  # several times quicker than torch.tensor
