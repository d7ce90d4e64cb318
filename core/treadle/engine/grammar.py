"""Structured output: which tokens a job's grammar allows next."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray
from tokenizers import Tokenizer

from treadle.errors import InvalidRequestError, TreadleError, describe
from treadle.messages import Job

_END = "<|end of grammar|>"
_COMPILERS = 4  # so that a quick grammar need not wait for a slow one
_REMEMBERED = 32
# For each byte of a mask, what to add to its eight logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)


def grammar_tokenizer(tokenizer_json: str, vocab_size: int) -> LLTokenizer:
    """llguidance's index of a vocabulary. It takes a second or so to build.

    Each job has its own end tokens, so llguidance is given one that no model knows.
    """
    parts: dict[str, Any] = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts["added_tokens"])
    end = max([len(msgspec.json.decode(model["vocab"])), *(token["id"] + 1 for token in added)])
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts["added_tokens"] = [*added, {"id": end, "content": _END, "special": True, **plain}]
    text = msgspec.json.encode(parts).decode()
    tokenizer = LLTokenizer(text, n_vocab=max(vocab_size, end + 1), eos_token=end, slices=[])
    if tokenizer.decode_bytes([end]) != _END.encode():
        raise TreadleError("Structured output needs a tokenizer whose ids have no gaps.")
    misread = {
        token: data
        for token, data in _ordinary_added_tokens(added, parts["decoder"]).items()
        if tokenizer.is_special_token(token) or tokenizer.decode_bytes([token]) != data
    }
    if misread:
        return LLTokenizer(TokenizerWrapper(_Corrected(tokenizer, misread)))
    return tokenizer.with_slices(LLTokenizer.general_slices())


def _ordinary_added_tokens(added: Iterable[Any], decoding: msgspec.Raw) -> dict[int, bytes]:
    """The text that each adds to a reply, by the same rule as in text/tokenizer.py."""
    parts = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "decoder": decoding}
    decoder = Tokenizer.from_str(msgspec.json.encode(parts).decode()).decoder

    def text_of(piece: str) -> str:
        text: str = decoder.decode(["a", piece])[1:]  # a first word would lose its space
        return piece if "\ufffd" in text else text

    return {each["id"]: text_of(each["content"]).encode() for each in added if not each["special"]}


class _Corrected:
    """A vocabulary in the form that TokenizerWrapper takes, with some tokens made plain text.

    Left to itself, llguidance takes every added token in angle brackets for a special one, and
    so would forbid Gemma's <table> in any string.
    """

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer, texts: Mapping[int, bytes]) -> None:
        self._tokenizer = tokenizer
        every = range(tokenizer.vocab_size)
        self.eos_token_id = tokenizer.eos_token
        self.tokens = [texts.get(i) or tokenizer.decode_bytes([i]) for i in every]
        special = filter(tokenizer.is_special_token, every)
        self.special_token_ids = [i for i in special if i not in texts]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.tokenize_bytes(text)


class Constraint:
    """One job's place in its grammar. Its methods raise TreadleError if the grammar fails."""

    def __init__(self, job: Job, compiled: Future[tuple[LLTokenizer, LLMatcher]]) -> None:
        self.compiled = compiled
        self._job = job
        self._own: LLMatcher | None = None

    @property
    def is_complete(self) -> bool:
        return self._matcher().is_stopped()

    def consume(self, token: int) -> None:
        self._matcher().consume_token(token)

    def next_biases(self, vocab_size: int, may_end: bool) -> NDArray[np.float32] | None:
        """0 for each token that may follow and -inf for the rest, or None if the text is over."""
        tokenizer, _ = self.compiled.result()
        mask = np.frombuffer(self._matcher().compute_bitmask(), np.uint8).copy()
        is_whole = self._matcher().is_accepting()
        ends = self._job.end_tokens
        # An end token adds no text, so it cannot stand for text that the grammar wants.
        as_text = (token for token in ends if not tokenizer.is_special_token(token))
        _clear(mask, [tokenizer.eos_token, *as_text, *range(vocab_size, -(-vocab_size // 8) * 8)])
        mask = mask[: -(-vocab_size // 8)]
        if not mask.any():
            if is_whole:
                return None
            raise InvalidRequestError(
                "The grammar allows no token that could go on from here. "
                "Check that it needs none of the stop tokens."
            )
        biases = _BIASES.take(mask, axis=0).reshape(-1)[:vocab_size]
        if is_whole:
            biases[ends] = 0 if may_end else -np.inf
        return biases

    def _matcher(self) -> LLMatcher:
        if self._own is None:
            self._own = self.compiled.result()[1].deep_copy()
            self._own.consume_tokens(self._job.generated)
        if self._own.is_error():
            reason = self._own.get_error().strip().partition("\n")[0][:200]
            raise InvalidRequestError(f"The grammar cannot be followed ({reason}). Simplify it.")
        return self._own


class Grammars:
    """Compiles on other threads, which llguidance does without the GIL."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int) -> None:
        threads = ThreadPoolExecutor(_COMPILERS, "grammar")

        @lru_cache(1)
        def vocabulary() -> Future[LLTokenizer]:
            return threads.submit(lambda: grammar_tokenizer(tokenizer_json(), vocab_size))

        @lru_cache(_REMEMBERED)
        def compiled(grammar: str, _salt: str | None) -> Future[tuple[LLTokenizer, LLMatcher]]:
            return threads.submit(_compile, vocabulary(), grammar)

        self._compiled = compiled

    def constrain(self, job: Job, grammar: str) -> Constraint:
        return Constraint(job, self._compiled(grammar, job.cache_salt))


def _compile(vocabulary: Future[LLTokenizer], grammar: str) -> tuple[LLTokenizer, LLMatcher]:
    try:
        tokenizer = vocabulary.result()
        # A verbose error would quote the user's text.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and copies inherit what it learns
    except Exception as error:
        raise TreadleError(f"The grammar cannot be compiled ({describe(error)}).") from None
    return tokenizer, matcher


def _clear(mask: NDArray[np.uint8], tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 8] &= 0xFF ^ (1 << token % 8)
