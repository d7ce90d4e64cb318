"""Drawing tokens, as `Draws` defines it."""

import torch
from torch import Tensor

from treadle.backend import Draws


def draw_tokens(logits: Tensor, draws: Draws) -> Tensor:
    columns = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.uniform)
    settings = zip(*(column.tolist() for column in columns), strict=True)
    tokens = [_draw(row, *setting) for row, setting in zip(logits, settings, strict=True)]
    return torch.tensor(tokens, dtype=torch.int32)


def _draw(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float
) -> int:
    top = logits.max()
    if not top.isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    floor = logits.topk(top_k).values[-1] if 0 < top_k < len(logits) else -torch.inf
    tokens = (logits >= floor).nonzero().flatten()
    weights = ((logits[tokens] - top).double() / temperature).exp()
    weights[weights < min_p] = 0
    if top_p < 1:
        heaviest = weights.sort(descending=True).values
        held = heaviest.cumsum(0)
        weights[weights < heaviest[torch.searchsorted(held, top_p * held[-1])]] = 0
    passed = weights.cumsum(0)
    return int(tokens[torch.searchsorted(passed, uniform * passed[-1], right=True)])
