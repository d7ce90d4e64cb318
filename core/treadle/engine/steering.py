"""Bans and forces tokens as a job asks.

Each rule depends only on the tokens generated so far and keeps no state, so a draft that is
refused, or a job that is resumed in another engine, cannot change what it does.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.messages import Job, ThinkingBudget

# Far above any logit, yet finite: a grammar that must first finish a character still can.
_FORCE = 1e4
# A thought opens within this many tokens of the reply's start, and is closed as soon when it must.
_LEEWAY = 32


def is_steered(job: Job) -> bool:
    return bool(job.bad_words or job.allowed_tokens or job.thinking_budget)


def steer(row: NDArray[np.float32], job: Job, generated: Sequence[int]) -> None:
    forced = _closing_token(job.thinking_budget, generated) if job.thinking_budget else None
    if job.allowed_tokens:
        kept = row[job.allowed_tokens]
        row[:] = -np.inf
        row[job.allowed_tokens] = kept
    row[[word[-1] for word in job.bad_words if _ends_with(generated, word[:-1])]] = -np.inf
    if forced is not None:
        row[forced] = _FORCE


def _closing_token(budget: ThinkingBudget, generated: Sequence[int]) -> int | None:
    """The next token of the closing marker, if the thought is open and has spent its budget."""
    if not budget.tokens <= len(generated) <= budget.tokens + 2 * _LEEWAY:
        return None
    texts = [budget.spellings.get(token, b"?") for token in generated]
    counts = range(min(_LEEWAY, len(texts) - budget.tokens) + 1)
    is_spent = any(b"".join(texts[:n]).lstrip().startswith(budget.opening) for n in counts)
    if not is_spent or budget.closing in b"".join(texts):
        return None
    closing = budget.closing_tokens
    return next(
        closing[n] for n in reversed(range(len(closing))) if _ends_with(generated, closing[:n])
    )


def _ends_with(tokens: Sequence[int], end: list[int]) -> bool:
    return not end or list(tokens[-len(end) :]) == end
