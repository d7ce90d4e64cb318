"""Builds a response's output items from a reply's pieces, and tells of each step as an event."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from treadle.text.markup.parser import Part
from treadle.text.reply import Piece
from treadle_api.http.openai.formats import Scores
from treadle_api.http.reading import Json

Events = Iterator[tuple[str, Json]]  # each one's type, without "response.", and its fields

# For each kind of part: what its events are named after, and the field that has all its text.
_STREAMS = {
    "reasoning": ("reasoning_text", "text"),
    "text": ("output_text", "text"),
    "arguments": ("function_call_arguments", "arguments"),
}


class Output:
    """An event refers to the items themselves, so write it out before taking the next."""

    def __init__(self, scores: Scores) -> None:
        self.items: list[Json] = []
        self._scores = scores
        self._kind: str | None = None  # of the open item
        self._place: Json = {}
        self._texts: list[str] = []
        self._logprobs: list[Json] = []  # of the open item
        self._unsent: list[Json] = []  # of tokens whose text is held back

    def add(self, piece: Piece, met_stop_string: bool) -> Events:
        self._unsent += self._scores.entries(t for t in piece.tokens if not t.is_reasoning)
        for part in piece.parts:
            if part.kind != self._kind:
                yield from self.close("completed")
                yield from self._open(part)
            if part.kind == "call":
                continue
            delta: dict[str, Any] = {**self._place, "delta": part.text}
            self._texts.append(part.text)
            if part.kind == "text":
                delta["logprobs"], self._unsent = self._unsent, []
                self._logprobs += delta["logprobs"]
            yield f"{_STREAMS[part.kind][0]}.delta", delta
        if self._kind == "arguments" and piece.parts:
            self._unsent = []
        if piece.finish_reason:
            if not self.items:
                yield from self._open(Part("text", ""))
            is_cut = piece.finish_reason != "stop" or (met_stop_string and self._is_in_a_call())
            yield from self.close("incomplete" if is_cut else "completed")

    def _is_in_a_call(self) -> bool:
        if self._kind != "arguments":
            return False
        try:
            json.loads("".join(self._texts))
        except (ValueError, RecursionError):
            return True
        return False

    def close(self, status: str) -> Events:
        if self._kind is None:
            return
        (stream, field), item = _STREAMS[self._kind], self.items[-1]
        whole: Json = {field: "".join(self._texts)}
        if self._kind == "text":
            whole["logprobs"] = self._logprobs
        (item["content"][0] if "content" in item else item).update(whole)
        item["status"] = status
        self._kind, self._texts, self._logprobs = None, [], []
        yield f"{stream}.done", self._place | whole
        if "content" in item:
            yield "content_part.done", {**self._place, "part": item["content"][0]}
        yield "output_item.done", {"output_index": len(self.items) - 1, "item": item}

    def _open(self, part: Part) -> Events:
        item: Json
        content: Json | None = None
        if part.kind == "call":
            prefix, item = "fc", {"type": "function_call", "call_id": part.call_id}
            item |= {"name": part.text, "arguments": ""}
        elif part.kind == "reasoning":
            prefix, item = "rs", {"type": "reasoning", "summary": [], "content": []}
            content = {"type": "reasoning_text", "text": ""}
        else:
            prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
            content = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        item |= {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"}
        self._kind = "arguments" if part.kind == "call" else part.kind
        self._place = {"item_id": item["id"], "output_index": len(self.items)}
        self.items.append(item)
        yield "output_item.added", {"output_index": len(self.items) - 1, "item": item}
        if content:
            item["content"].append(content)
            self._place["content_index"] = 0
            yield "content_part.added", {**self._place, "part": content}
