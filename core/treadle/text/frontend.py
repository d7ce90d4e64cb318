"""Checks a request against the model, and turns it into jobs for the engine."""

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from treadle.config import EngineConfig
from treadle.engine.messages import Job, Limits
from treadle.errors import InvalidRequestError
from treadle.sampling_params import SamplingParams
from treadle.text.defaults import read_defaults
from treadle.text.reply import Reply
from treadle.text.tokenizer import Tokenizer

_Value = TypeVar("_Value")


class Frontend:
    def __init__(
        self, folder: Path, tokenizer: Tokenizer, limits: Limits, config: EngineConfig | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self._defaults = read_defaults(folder, tokenizer.eos_token_id)
        self._ids = itertools.count()

    def prepare(
        self, prompt: str | Sequence[int], params: SamplingParams, is_chat: bool = False
    ) -> list[Reply]:
        """One reply, each with its job, for each of the `n` choices."""
        field = "messages" if is_chat else "prompt"
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        if not tokens:
            raise InvalidRequestError(f"{field} is empty. Send at least one token.", field)
        max_tokens = self._max_tokens(len(tokens), params, field)
        self._check_ids(tokens, field)
        self._check_ids(params.logit_bias, "logit_bias")
        self._check_ids(params.stop_token_ids, "stop_token_ids")

        defaults = self._defaults
        model_ends = () if params.ignore_eos else defaults.end_tokens
        ends = {end for end in model_ends if 0 <= end < self.limits.vocab_size}
        # Special tokens add no text, so a stop string that names one could never match it.
        ends.update(params.stop_token_ids, self.tokenizer.special_ids(params.stop_strings))
        if params.min_tokens and len(ends) == self.limits.vocab_size:
            raise InvalidRequestError(
                "stop_token_ids leaves no token with which to reach min_tokens. Shorten it.",
                "stop_token_ids",
            )
        top_k = max(0, _given(params.top_k, defaults.top_k))
        seed = _given(params.seed, secrets.randbits(64))
        jobs = (
            Job(
                id=next(self._ids),
                prompt=tokens,
                max_tokens=max_tokens,
                seed=_choice_seed(seed, choice),
                min_tokens=params.min_tokens,
                end_tokens=sorted(ends),
                # top_k 1 means greedy, even where the two best tokens tie.
                temperature=0 if top_k == 1 else _given(params.temperature, defaults.temperature),
                top_k=top_k,
                top_p=_given(params.top_p, defaults.top_p),
                min_p=_given(params.min_p, defaults.min_p),
                presence_penalty=params.presence_penalty,
                frequency_penalty=params.frequency_penalty,
                repetition_penalty=_given(params.repetition_penalty, defaults.repetition_penalty),
                logit_bias=dict(params.logit_bias),
                logprobs=params.logprobs,
                prompt_logprobs=params.prompt_logprobs,
            )
            for choice in range(params.n)
        )
        starts_text = is_chat or all(map(self.tokenizer.is_special, tokens))
        return [Reply(job, self.tokenizer, params.stop_strings, starts_text) for job in jobs]

    def _max_tokens(self, prompt_tokens: int, params: SamplingParams, field: str) -> int:
        context = self.limits.max_model_len
        needed = _given(params.max_tokens, max(1, params.min_tokens))
        if prompt_tokens + needed > context:
            raise InvalidRequestError(
                f"The model's maximum context length is {context} tokens, and this request needs "
                f"{prompt_tokens + needed}: {prompt_tokens} in the prompt and {needed} for the "
                "reply. Shorten the prompt or lower max_tokens.",
                field,
                code="context_length_exceeded",
            )
        usual = max(needed, self._defaults.max_new_tokens or context)
        return _given(params.max_tokens, min(usual, context - prompt_tokens))

    def _check_ids(self, tokens: Iterable[int], field: str) -> None:
        size = self.limits.vocab_size
        for token in tokens:
            if not (isinstance(token, int) and 0 <= token < size):
                raise InvalidRequestError(
                    f"{field} holds the token id {token!r}. Use ids from 0 to {size - 1}.", field
                )


def _given(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


def _choice_seed(seed: int, choice: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
