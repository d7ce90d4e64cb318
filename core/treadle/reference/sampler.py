"""Drawing tokens, as `Draws` defines it. In NumPy: torch's threads spin on a backend's cores."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backend import Draws


def draw_tokens(logits: Tensor, draws: Draws) -> Tensor:
    columns = draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.uniform
    rows = zip(logits.numpy(), *(column.tolist() for column in columns), strict=True)
    return torch.tensor([_draw(*row) for row in rows], dtype=torch.int32)


def _draw(
    logits: NDArray[np.float32],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    uniform: float,
) -> int:
    best = int(logits.argmax())  # a NaN counts as the largest
    if not np.isfinite(logits[best]):
        return -1
    if temperature == 0:
        return best
    least = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else -np.inf
    tokens = np.flatnonzero(logits >= least)
    weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / temperature)
    weights[weights < min_p] = 0
    if top_p < 1:
        descending = np.sort(weights)[::-1]
        held = descending.cumsum()
        weights[weights < descending[held.searchsorted(top_p * held[-1])]] = 0
    passed = weights.cumsum()
    return int(tokens[passed.searchsorted(uniform * passed[-1], side="right")])
