"""Checks of the sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import torch
from torch import Tensor

from treadle.backend import Draws
from treadle.contract.assertions import require, require_form, unchanged
from treadle.contract.inputs import Random, indexes
from treadle.runtime.kernels import Kernels
from treadle.runtime.reference import draw_tokens

SETTINGS: tuple[Mapping[str, float], ...] = (
    {},
    {"temperature": 0},
    {"temperature": 0.3},
    {"temperature": 1e-30},
    {"top_k": 5},
    {"top_k": 100},
    {"top_k": 10**6},
    {"top_p": 0.8},
    {"top_p": 0},
    {"min_p": 0.1},
    {"min_p": 1},
    {"temperature": 2, "top_k": 12, "top_p": 0.7, "min_p": 0.02},
)


def make_draws(uniform: Tensor, settings: Sequence[Mapping[str, float]]) -> Draws:
    """The rows take the settings in turn."""

    def column(name: str, default: float, dtype: torch.dtype = torch.float32) -> Tensor:
        rows = (settings[row % len(settings)] for row in range(len(uniform)))
        return torch.tensor([row.get(name, default) for row in rows], dtype=dtype)

    return Draws(
        temperature=column("temperature", 1),
        top_k=column("top_k", 0, torch.int32),
        top_p=column("top_p", 1),
        min_p=column("min_p", 0),
        uniform=uniform.double(),
    )


def every_setting(kernels: Kernels, vocabulary: int, repeats: int = 60) -> None:
    random, rows = Random(), repeats * len(SETTINGS)
    logits = (random.normal(rows, vocabulary) * 3).bfloat16().float()  # coarse, so that some tie
    logits[:, 1] = -torch.inf
    draws = make_draws(random.uniform(rows), SETTINGS)
    _require_tokens(kernels, logits, draws, draw_tokens(logits, draws))


def ends_of_the_range(kernels: Kernels) -> None:
    logits = torch.full((2, 200), -torch.inf)
    logits[:, 70:73] = 0
    draws = make_draws(torch.tensor([0, 1 - 2**-53], dtype=torch.float64), [{}])
    _require_tokens(kernels, logits, draws, indexes([70, 72]))


def unusable_logits(kernels: Kernels) -> None:
    logits = torch.zeros(5, 100)
    logits[0, 5] = logits[1, 99] = torch.nan
    logits[2, 7], logits[3] = torch.inf, -torch.inf
    for temperature in (0, 1):
        draws = make_draws(torch.zeros(5), [{"temperature": temperature}])
        _require_tokens(kernels, logits, draws, indexes([-1, -1, -1, -1, 0]))


def _require_tokens(kernels: Kernels, logits: Tensor, draws: Draws, wanted: Tensor) -> None:
    with unchanged(logits, draws):
        got = kernels.sampler(logits, draws)
    require_form(got, wanted.shape, torch.int32)
    row = int((got != wanted).int().argmax())
    setting = ", ".join(f"{f.name} {getattr(draws, f.name)[row]:g}" for f in fields(draws)[:4])
    require(torch.equal(got, wanted), f"it drew the wrong token in row {row}, with {setting}")
