"""How far one model's predictions are from another's."""

from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS = 64  # of logits at a time


@dataclass(frozen=True, kw_only=True)
class Quality:
    tokens: int  # those predicted, which is all but each passage's first
    perplexity: float
    original_perplexity: float
    kl_divergence: float  # the mean of KL(original || quantized), in nats
    top_token_agreement: float


class Tally:
    def __init__(self) -> None:
        self._tokens = 0
        self._sums = torch.zeros(4, dtype=torch.float64)

    def add(self, passage: list[int], logits: Tensor, original_logits: Tensor) -> None:
        """The logits have a row for each of the passage's tokens."""
        self._tokens += len(passage) - 1
        tensors = torch.tensor(passage[1:])[:, None], logits[:-1], original_logits[:-1]
        for following, got, exact in zip(*(torch.split(t, _ROWS) for t in tensors), strict=True):
            got, exact = got.log_softmax(dim=1), exact.log_softmax(dim=1)
            figures = (
                -got.gather(1, following),
                -exact.gather(1, following),
                (exact.exp() * (exact - got)).sum(dim=1),
                got.argmax(dim=1) == exact.argmax(dim=1),
            )
            self._sums += torch.stack([figure.sum(dtype=torch.float64) for figure in figures])

    def quality(self) -> Quality:
        surprise, original_surprise, divergence, agreement = self._sums / self._tokens
        return Quality(
            tokens=self._tokens,
            perplexity=float(surprise.exp()),
            original_perplexity=float(original_surprise.exp()),
            kl_divergence=float(divergence.clamp(min=0)),  # rounding can leave it just under
            top_token_agreement=float(agreement),
        )
