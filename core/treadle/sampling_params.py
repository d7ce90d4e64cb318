"""What a request may ask of the sampler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import InvalidRequestError

MAX_CHOICES = 128
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
_LARGEST_COUNT = 2**31 - 1

# name: (lowest, highest, whole numbers only)
_RANGES: dict[str, tuple[float, float, bool]] = {
    "max_tokens": (0, _LARGEST_COUNT, True),
    "min_tokens": (0, _LARGEST_COUNT, True),
    "n": (1, MAX_CHOICES, True),
    "temperature": (0, 100, False),
    "top_k": (-1, _LARGEST_COUNT, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, False),
    "presence_penalty": (-2, 2, False),
    "frequency_penalty": (-2, 2, False),
    "repetition_penalty": (0.01, 100, False),
    "seed": (-(2**63), 2**64 - 1, True),
    "logprobs": (0, _LARGEST_COUNT, True),
    "prompt_logprobs": (0, _LARGEST_COUNT, True),
    "priority": (-(2**63), 2**63 - 1, True),
    "thinking_token_budget": (-1, _LARGEST_COUNT, True),
}
_SHAPES = {"json_schema": Mapping, "regex": str, "choice": Sequence, "grammar": str}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. None means the default, which may be the model's own."""

    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    bad_words: Sequence[str] = ()
    allowed_token_ids: Sequence[int] | None = None
    priority: int = 0  # the lowest is served first
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        for name in ("stop", "stop_token_ids", "logit_bias", "bad_words", *_RANGES):
            if getattr(self, name) is None:
                default = {} if name == "logit_bias" else getattr(SamplingParams, name)
                object.__setattr__(self, name, default)
        for name, (lowest, highest, whole) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check_range(name, value, lowest, highest, whole)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, -100, 100, whole=False)
        self._check_stops()
        self._check_bans()
        self._check_shape()
        if self.min_tokens > (math.inf if self.max_tokens is None else self.max_tokens):
            raise InvalidRequestError(
                f"min_tokens is {self.min_tokens}, above max_tokens ({self.max_tokens}). Lower it.",
                "min_tokens",
            )

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """Clients send an empty string to mean that there is none."""
        return tuple(filter(None, (self.stop,) if isinstance(self.stop, str) else self.stop))

    def _check_stops(self) -> None:
        stops = self.stop_strings
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise InvalidRequestError(
                f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} "
                "characters. Shorten it.",
                "stop",
            )

    def _check_bans(self) -> None:
        words = self.bad_words
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise InvalidRequestError("bad_words must be a list of strings.", "bad_words")
        if len(words) > MAX_BAD_WORDS or any(len(word) > MAX_STOP_LENGTH for word in words):
            raise InvalidRequestError(
                f"bad_words takes up to {MAX_BAD_WORDS} strings of up to {MAX_STOP_LENGTH} "
                "characters. Shorten it.",
                "bad_words",
            )
        if self.allowed_token_ids is not None and len(self.allowed_token_ids) == 0:
            raise InvalidRequestError(
                "allowed_token_ids is empty. Add a token, or leave it out.", "allowed_token_ids"
            )

    def _check_shape(self) -> None:
        given = [name for name in _SHAPES if getattr(self, name) is not None]
        if len(given) > 1:
            raise InvalidRequestError(f"{' and '.join(given)} clash. Give only one.", given[1])
        for name in given:
            if not isinstance(getattr(self, name), kind := _SHAPES[name]):
                raise InvalidRequestError(f"{name} must be a {kind.__name__}.", name)
        if (choice := self.choice) is not None and (
            isinstance(choice, str) or {isinstance(text, str) for text in choice} != {True}
        ):
            raise InvalidRequestError("choice must be a list of one or more strings.", "choice")


def _check_range(name: str, value: object, lowest: float, highest: float, whole: bool) -> None:
    is_number = isinstance(value, int) or (isinstance(value, float) and not whole)
    if not (is_number and lowest <= value <= highest):  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        raise InvalidRequestError(
            f"{name} must be {kind} from {lowest} to {highest}, not {value!r}.", name
        )
