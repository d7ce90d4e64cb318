"""How pieces of a reply are written for each route."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from treadle.text.markup.parser import Part
from treadle.text.reply import Detokenizer, Piece, Reply, Token
from treadle.text.tokenizer import Tokenizer
from treadle_api.http.fields import Json
from treadle_api.http.logprobs import Scores
from treadle_api.http.openai.bodies.completions import ChatBody, ChoicesBody, CompletionBody

_ARGUMENTS = {"function": "arguments", "custom": "input"}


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
        self._calls: list[list[str]] = [[] for _ in replies]  # the types of those begun so far
        tools = (tool.for_template() for tool in body.tools)
        self._custom_names = {tool["custom"]["name"] for tool in tools if "custom" in tool}

    def whole(self, index: int, piece: Piece) -> Json:
        message = {"role": "assistant", **self._message(index, piece.parts), "refusal": None}
        if self._calls[index]:
            message["content"] = message["content"] or None
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(index, piece, "message", message)

    def chunk(self, index: int, piece: Piece, is_first: bool) -> Json:
        delta = self._message(index, piece.parts)
        if (self._body.tools or self._body.functions) and not delta["content"]:
            del delta["content"]  # a reply of calls alone has none
        return self._choice(
            index, piece, "delta", {"role": "assistant", **delta} if is_first else delta
        )

    def about_prompt(self, first: Piece) -> Json:
        return _about_prompt(self._body, self._replies[0], first, self._scores)

    def _message(self, index: int, parts: Sequence[Part]) -> Json:
        content, reasoning = "", ""
        calls: list[Json] = []
        begun = self._calls[index]
        for part in parts:
            if part.kind == "text":
                content += part.text
            elif part.kind == "reasoning":
                reasoning += part.text
            elif part.kind == "call":
                begun.append(kind := "custom" if part.text in self._custom_names else "function")
                call = {"index": len(begun) - 1, "id": part.call_id, "type": kind}
                calls.append({**call, kind: {"name": part.text, _ARGUMENTS[kind]: ""}})
            else:
                kind = begun[-1]
                calls = calls or [{"index": len(begun) - 1, kind: {_ARGUMENTS[kind]: ""}}]
                calls[-1][kind][_ARGUMENTS[kind]] += part.text
        message: Json = {"content": content}
        if reasoning and self._body.include_reasoning:
            # vLLM has used both names.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls and self._body.functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _choice(self, index: int, piece: Piece, key: str, message: Json) -> Json:
        choice = {"index": index, key: message, "logprobs": None, **_ending(piece)}
        if self._body.logprobs:
            entries = self._scores.entries(piece.content_tokens)
            choice["logprobs"] = {"content": entries, "refusal": None}
        # A stop string may have cut a call short.
        has_ended = piece.finish_reason == "stop" and not isinstance(piece.stop_reason, str)
        if has_ended and self._calls[index]:
            choice["finish_reason"] = "function_call" if self._body.functions else "tool_calls"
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
            **_ending(piece),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        if is_first:
            choice |= _about_prompt(self._body, self._replies[index], piece, self._scores)
        return choice

    def about_prompt(self, first: Piece) -> Json:
        return {}  # each choice has its own


def _ending(piece: Piece) -> Json:
    return {"finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}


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
