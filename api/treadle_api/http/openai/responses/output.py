"""Builds a response's output items from a reply's pieces, and tells of each step as an event."""

import json
from collections.abc import Iterator
from typing import Any

from treadle.text.markup.parser import Part
from treadle.text.reply import Piece
from treadle_api.http.fields import Json
from treadle_api.http.logprobs import Scores
from treadle_api.http.openai.responses.store import item_id
from treadle_api.http.openai.responses.tools import Toolbox

Events = Iterator[tuple[str, Json]]  # each one's type, without "response.", and its fields

# For each type of item: how its id starts, what its events are named after, and the field that has
# all its text.
_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class Output:
    """An event refers to the items themselves, so write it out before taking the next."""

    def __init__(self, response_id: str, scores: Scores, toolbox: Toolbox) -> None:
        self.items: list[Json] = []
        self.was_cut = False  # the last item
        self._response_id = response_id
        self._toolbox = toolbox
        self._scores = scores
        self._kind: str | None = None  # of the open item
        self._place: Json = {}
        self._texts: list[str] = []
        self._logprobs: list[Json] = []  # of the open item
        self._unsent: list[Json] = []  # of tokens whose text is held back

    def add(self, piece: Piece) -> Events:
        self._unsent += self._scores.entries(piece.content_tokens)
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
            yield f"{_TYPES[self.items[-1]['type']][1]}.delta", delta
        if piece.finish_reason:
            if not self.items:
                yield from self._open(Part("text", ""))
            is_stopped = isinstance(piece.stop_reason, str) and self._is_in_a_call()
            self.was_cut = piece.finish_reason != "stop" or is_stopped
            yield from self.close("incomplete" if self.was_cut else "completed")

    def _is_in_a_call(self) -> bool:
        if self._kind != "arguments":
            return False
        if "input" in self.items[-1]:
            return True  # free text does not show whether it is whole
        try:
            json.loads("".join(self._texts))
        except (ValueError, RecursionError):
            return True
        return False

    def catch_up(self) -> Json:
        """Writes the text so far into the open item, and gives the fields that hold it."""
        if self._kind is None:
            return {}
        item = self.items[-1]
        whole: Json = {_TYPES[item["type"]][2]: "".join(self._texts)}
        if self._kind == "text":
            whole["logprobs"] = self._logprobs
        (item["content"][0] if "content" in item else item).update(whole)
        return whole

    def close(self, status: str) -> Events:
        if self._kind is None:
            return
        whole, item = self.catch_up(), self.items[-1]
        if "status" in item:
            item["status"] = status
        self._kind, self._texts, self._logprobs = None, [], []
        yield f"{_TYPES[item['type']][1]}.done", self._place | whole
        if "content" in item:
            yield "content_part.done", {**self._place, "part": item["content"][0]}
        yield "output_item.done", {"output_index": len(self.items) - 1, "item": item}

    def _open(self, part: Part) -> Events:
        item: Json
        content: Json | None = None
        if part.kind == "call":
            item = {**self._toolbox.call_of(part.text), "call_id": part.call_id}
            item[_TYPES[item["type"]][2]] = ""
        elif part.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
            content = {"type": "reasoning_text", "text": ""}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
            content = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        item["id"] = item_id(_TYPES[item["type"]][0], self._response_id, len(self.items))
        if item["type"] != "custom_tool_call":  # the specification gives that no status
            item["status"] = "in_progress"
        self._kind = "arguments" if part.kind == "call" else part.kind
        self._place = {"item_id": item["id"], "output_index": len(self.items)}
        self.items.append(item)
        yield "output_item.added", {"output_index": len(self.items) - 1, "item": item}
        if content:
            item["content"].append(content)
            self._place["content_index"] = 0
            yield "content_part.added", {**self._place, "part": content}
