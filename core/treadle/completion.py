"""What the Python API returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """From the model's own logits, before bias, penalties and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, likeliest first


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON as the model wrote it, or a custom tool's input


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    logprobs: list[TokenLogprob]  # empty unless asked for
    prompt_logprobs: list[TokenLogprob]  # the same; from the prompt's second token on
    reasoning: str = ""  # what a thinking model wrote in a chat before `text`
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | int | None = None  # the stop string or token of the request that ended it
