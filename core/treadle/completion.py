"""What the Python API returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """From the model's own logits, before bias, penalties and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, likeliest first


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    logprobs: list[TokenLogprob]  # empty unless asked for
    prompt_logprobs: list[TokenLogprob]  # the same; from the prompt's second token on
    reasoning: str = ""  # what a thinking model wrote in a chat before `text`
