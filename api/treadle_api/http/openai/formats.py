"""How pieces of a reply are written for each route."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from treadle.messages import Score
from treadle.text.markup.parser import Part
from treadle.text.reply import Detokenizer, Piece, Reply, Token
from treadle.text.tokenizer import Tokenizer
from treadle_api.http.openai.bodies.completions import ChatBody, ChoicesBody, CompletionBody
from treadle_api.http.reading import Json


@dataclass(frozen=True)
class Scores:
    """Writes logprobs."""

    tokenizer: Tokenizer
    as_ids: bool = False

    def name(self, token: int) -> str:
        return f"token_id:{token}" if self.as_ids else self.tokenizer.token_text(token)

    def entries(self, tokens: Iterable[Token]) -> list[Json]:
        """As in a chat."""
        return [
            self._entry(token.id, token.score.logprob)
            | {"top_logprobs": [self._entry(*candidate) for candidate in token.score.top]}
            for token in tokens
            if token.score
        ]

    def top(self, token: int, score: Score, count: int) -> dict[str, float]:
        """As in a completion, where the chosen token is always among them."""
        top: dict[str, float] = {}
        for candidate, logprob in (*score.top[:count], (token, score.logprob)):
            top.setdefault(self.name(candidate), logprob)
        return top

    def of_prompt(self, reply: Reply, whole: Piece, count: int) -> list[Json | None]:
        """As vLLM's prompt_logprobs. A token that is not among the likeliest has no rank."""
        rows: list[Json | None] = [None]
        for token, score in zip(reply.job.prompt[1:], whole.prompt_scores, strict=True):
            ranked = [(None, (token, score.logprob)), *enumerate(score.top[:count], start=1)]
            rows.append(
                {
                    str(id): {"logprob": logprob, "rank": rank, "decoded_token": self.name(id)}
                    for rank, (id, logprob) in ranked
                }
            )
        return rows

    def _entry(self, token: int, logprob: float) -> Json:
        data = self.tokenizer.token_bytes(token)
        return {"token": self.name(token), "logprob": logprob, "bytes": list(data)}


class Format(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, piece: Piece) -> Json:
        """A finished choice."""

    def chunk(self, index: int, piece: Piece, is_first: bool) -> Json:
        """A streamed part of a choice."""

    def about_prompt(self, first: Piece) -> Json:
        """What stands beside the choices, in a whole reply or its first chunk."""


class ChatFormat:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, replies: Sequence[Reply], scores: Scores) -> None:
        self._body = body
        self._replies = replies
        self._scores = scores
        self._calls = [0] * len(replies)  # begun so far

    def whole(self, index: int, piece: Piece) -> Json:
        message = {"role": "assistant", **self._message(index, piece.parts), "refusal": None}
        if calls := message.get("tool_calls"):
            message["content"] = message["content"] or None
            for call in calls:
                del call["index"]
        return self._choice(index, piece, "message", message)

    def chunk(self, index: int, piece: Piece, is_first: bool) -> Json:
        delta = self._message(index, piece.parts)
        if self._body.tools and not delta["content"]:
            del delta["content"]  # a reply of calls alone has none
        return self._choice(
            index, piece, "delta", {"role": "assistant", **delta} if is_first else delta
        )

    def about_prompt(self, first: Piece) -> Json:
        return _about_prompt(self._body, self._replies[0], first, self._scores)

    def _message(self, index: int, parts: Sequence[Part]) -> Json:
        content, reasoning = "", ""
        calls: list[Json] = []
        for part in parts:
            if part.kind == "text":
                content += part.text
            elif part.kind == "reasoning":
                reasoning += part.text
            elif part.kind == "call":
                call = {"index": self._calls[index], "id": part.call_id, "type": "function"}
                calls.append({**call, "function": {"name": part.text, "arguments": ""}})
                self._calls[index] += 1
            elif calls:
                calls[-1]["function"]["arguments"] += part.text
            else:
                calls = [{"index": self._calls[index] - 1, "function": {"arguments": part.text}}]
        message: Json = {"content": content}
        if reasoning and self._body.include_reasoning:
            # vLLM has used both names.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _choice(self, index: int, piece: Piece, key: str, message: Json) -> Json:
        choice = {"index": index, key: message, "logprobs": None, "finish_reason": None}
        if self._body.logprobs:
            choice["logprobs"] = {"content": self._scores.entries(piece.tokens), "refusal": None}
        if reason := piece.finish_reason:
            # A stop string may have cut a call short.
            has_ended = reason == "stop" and self._replies[index].stop_reason is None
            choice["finish_reason"] = "tool_calls" if has_ended and self._calls[index] else reason
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return choice


class CompletionFormat:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        body: CompletionBody,
        replies: Sequence[Reply],
        scores: Scores,
        echoes: Sequence[Piece],
    ) -> None:
        """`echoes` has each choice's prompt, or an empty piece."""
        self._body = body
        self._replies = replies
        self._scores = scores
        self._echoes = echoes

    def whole(self, index: int, piece: Piece) -> Json:
        return self.chunk(index, piece, is_first=True)

    def chunk(self, index: int, piece: Piece, is_first: bool) -> Json:
        echo, logprobs = self._echoes[index], None
        if (count := self._body.logprobs) is not None:
            scores = [None, *piece.prompt_scores] if is_first else []
            tokens = [replace(t, score=s) for t, s in zip(echo.tokens, scores, strict=False)]
            tokens += [replace(t, offset=t.offset + len(echo.text)) for t in piece.tokens]
            logprobs = {
                "tokens": [self._scores.name(token.id) for token in tokens],
                "token_logprobs": [token.score and token.score.logprob for token in tokens],
                "top_logprobs": [
                    t.score and self._scores.top(t.id, t.score, count) for t in tokens
                ],
                "text_offset": [token.offset for token in tokens],
            }
        choice: Json = {
            "index": index,
            "text": echo.text + piece.text if is_first else piece.text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        if is_first:
            choice |= _about_prompt(self._body, self._replies[index], piece, self._scores)
        return choice

    def about_prompt(self, first: Piece) -> Json:
        return {}  # each choice has its own


def _about_prompt(body: ChoicesBody, reply: Reply, first: Piece, scores: Scores) -> Json:
    fields: Json = {"prompt_token_ids": reply.job.prompt} if body.return_token_ids else {}
    if body.prompt_logprobs is not None:
        fields["prompt_logprobs"] = scores.of_prompt(reply, first, body.prompt_logprobs)
    return fields


def echo_prompt(tokenizer: Tokenizer, prompt: str | list[int], tokens: list[int]) -> Piece:
    detokenizer = Detokenizer(tokenizer, starts_text=True)
    echo = Piece()
    for token in tokens:
        echo.tokens.append(Token(token, len(echo.text), None))
        echo.text += detokenizer.add(token)
        if tokenizer.is_special(token):
            name = tokenizer.token_text(token)
            # Unless the tokenizer added it, as many do at the start.
            if not isinstance(prompt, str) or prompt.startswith(name, len(echo.text)):
                echo.text += name
    echo.text = prompt if isinstance(prompt, str) else echo.text + detokenizer.finish()
    return echo
