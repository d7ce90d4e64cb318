"""How pieces of a reply are written for each route."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from treadle.engine.messages import Score
from treadle.text.reply import Detokenizer, Piece, Reply, Token
from treadle.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Format(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, piece: Piece) -> Json:
        """A finished choice."""

    def chunk(self, index: int, piece: Piece, is_first: bool) -> Json:
        """A streamed part of a choice."""


class ChatFormat:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs = with_logprobs

    def whole(self, index: int, piece: Piece) -> Json:
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        return self._choice(index, piece, message=message)

    def chunk(self, index: int, piece: Piece, is_first: bool) -> Json:
        role = {"role": "assistant"} if is_first else {}
        return self._choice(index, piece, delta={**role, "content": piece.text})

    def _choice(self, index: int, piece: Piece, **content: Json) -> Json:
        logprobs = None
        if self._with_logprobs:
            entries = [self._scored(token.id, token.score) for token in piece.tokens if token.score]
            logprobs = {"content": entries, "refusal": None}
        return {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _scored(self, token: int, score: Score) -> Json:
        top = [self._entry(*candidate) for candidate in score.top]
        return {**self._entry(token, score.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = self._tokenizer.token_text(token), self._tokenizer.token_bytes(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}


class CompletionFormat:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool, echoes: Sequence[Piece]) -> None:
        """`echoes` has each choice's prompt, or an empty piece."""
        self._tokenizer = tokenizer
        self._with_logprobs = with_logprobs
        self._echoes = echoes

    def whole(self, index: int, piece: Piece) -> Json:
        return self.chunk(index, piece, is_first=True)

    def chunk(self, index: int, piece: Piece, is_first: bool) -> Json:
        echo, logprobs = self._echoes[index], None
        if self._with_logprobs:
            scores = [None, *piece.prompt_scores] if is_first else []
            tokens = [replace(t, score=s) for t, s in zip(echo.tokens, scores, strict=False)]
            tokens += [replace(t, offset=t.offset + len(echo.text)) for t in piece.tokens]
            logprobs = {
                "tokens": [self._tokenizer.token_text(token.id) for token in tokens],
                "token_logprobs": [token.score and token.score.logprob for token in tokens],
                "top_logprobs": [t.score and self._top(t.id, t.score) for t in tokens],
                "text_offset": [token.offset for token in tokens],
            }
        return {
            "index": index,
            "text": echo.text + piece.text if is_first else piece.text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """As at OpenAI, the chosen token is always among them."""
        top: dict[str, float] = {}
        for candidate, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(self._tokenizer.token_text(candidate), logprob)
        return top


def echo_prompt(tokenizer: Tokenizer, prompt: str | list[int], reply: Reply) -> Piece:
    detokenizer = Detokenizer(tokenizer, starts_text=True)
    echo = Piece()
    for token in reply.job.prompt:
        echo.tokens.append(Token(token, len(echo.text), None))
        echo.text += detokenizer.add(token)
        if tokenizer.is_special(token):
            name = tokenizer.token_text(token)
            # Unless the tokenizer added it, as many do at the start.
            if not isinstance(prompt, str) or prompt.startswith(name, len(echo.text)):
                echo.text += name
    echo.text = prompt if isinstance(prompt, str) else echo.text + detokenizer.finish()
    return echo
