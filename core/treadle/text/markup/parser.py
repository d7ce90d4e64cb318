"""Takes a reply apart as it comes: thinking, then text and tool calls.

What looks like a call but is not one stays text. Only markers, a call's own punctuation and the
blank space around them are left out.
"""

import json
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from treadle.text.markup.formats import ARGS, CALL_ID, CallFormat, Thinking
from treadle.text.markup.reader import Reader, Waiting

Kind = Literal["reasoning", "text", "call", "arguments"]
TOOL_NAME = re.compile(r"[\w.:/-]*")
AFTER_THINKING = "\n\n"
_ARGUMENT_KEYS = ("arguments", "parameters")
_MOST_MISSES = 16  # each one reads ahead, perhaps to the end


@dataclass(slots=True)
class Part:
    kind: Kind
    text: str  # a call's is its name; arguments belong to the last call
    call_id: str = ""


@dataclass(frozen=True, kw_only=True)
class Markup:
    """What may appear in one reply."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt has the opening
    calls: CallFormat | None = None
    tool_names: Container[str] = ()

    @property
    def markers(self) -> list[str]:
        thinking, calls = self.thinking, self.calls
        markers = [thinking.opening, thinking.closing] if thinking else []
        return markers + ([calls.opening, calls.closing, CALL_ID, ARGS] if calls else [])


class Parser:
    def __init__(self, markup: Markup) -> None:
        self.is_thinking = markup.starts_thinking
        self._markup = markup
        self._reader = Reader()
        self._parts: list[Part] = []
        self._misses = 0
        self._steps = self._reply()

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        """The parts that this text settles."""
        self._reader.text += text
        self._reader.has_ended = is_last
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _give(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _give_text(self, text: str) -> None:
        self._give("text", text)

    def _reply(self) -> Waiting[None]:
        if thinking := self._markup.thinking:
            yield from self._thinking(thinking)
        if calls := self._markup.calls:
            yield from self._text_and_calls(calls)
        else:
            yield from self._reader.pass_on(self._give_text)

    def _thinking(self, thinking: Thinking) -> Waiting[None]:
        reader = self._reader
        if (yield from reader.take(thinking.opening)):
            self.is_thinking = True
            reader.cut()
        if self.is_thinking:
            yield from reader.pass_on(lambda text: self._give("reasoning", text), thinking.closing)
            yield from reader.take(thinking.closing)
            self.is_thinking = False
            for newline in AFTER_THINKING:
                if (yield from reader.sees(newline)):
                    reader.at += 1
            reader.cut()

    def _text_and_calls(self, format: CallFormat) -> Waiting[None]:
        reader = self._reader
        if format.may_be_bare:
            yield from self._calls(format, is_marked=False)
        if not format.opening:
            yield from reader.pass_on(self._give_text)
        while (yield from reader.peek()):
            if (yield from reader.take(format.opening)):
                if (yield from self._calls(format, is_marked=True)):
                    continue
                self._give_text(reader.cut())
            yield from reader.pass_on(self._give_text, format.opening)

    def _calls(self, format: CallFormat, is_marked: bool) -> Waiting[bool]:
        """Reads the calls that follow one opening; or nothing, if there is none."""
        reader, start = self._reader, self._reader.at
        is_list = yield from reader.take("[")
        if not (yield from self._call(format, is_marked)):
            reader.at = start
            return False
        while True:
            end = reader.at
            if not (yield from reader.take(",")):
                yield from reader.take(";")
            if not (yield from self._call(format, is_marked, may_be_named=False)):
                reader.at = end
                break
        if is_list:
            yield from reader.take("]")
        if format.closing:
            yield from reader.take(format.closing)
        if (yield from reader.is_blank_to_the_end()):
            reader.at = len(reader.text)
        reader.cut()
        return True

    def _call(
        self, format: CallFormat, is_marked: bool, may_be_named: bool = True
    ) -> Waiting[bool]:
        """Streams the arguments of a call that starts in the usual way."""
        reader, start = self._reader, self._reader.at
        is_named = may_be_named and is_marked and not (format.closing or format.may_be_bare)
        name = yield from self._json_head()
        in_object = bool(name)
        if not name and is_named:
            reader.at = start
            name = yield from self._named_head()
        if not self._is_tool(name, is_marked) or not (yield from reader.take("{")):
            reader.at = start
            return (yield from self._unusual_call(format, is_marked))

        reader.at -= 1
        reader.cut()
        self._parts.append(Part("call", name, format.new_id()))
        yield from reader.json_object(lambda text: self._give("arguments", text), format.closing)
        if in_object:
            if (yield from reader.take(",", '"id"', ":", '"')):  # as Mistral's may have
                yield from reader.run(TOOL_NAME)
                yield from reader.take('"')
            yield from reader.take("}")
        return True

    def _json_head(self) -> Waiting[str]:
        reader = self._reader
        if (yield from reader.take("{", '"name"', ":", '"')):
            name = yield from reader.run(TOOL_NAME)
            for key in _ARGUMENT_KEYS:
                if (yield from reader.take('"', ",", f'"{key}"', ":")):
                    return name
        return ""

    def _named_head(self) -> Waiting[str]:
        reader = self._reader
        yield from reader.take("")
        name = yield from reader.run(TOOL_NAME)
        if (yield from reader.take(CALL_ID)):
            yield from reader.run(TOOL_NAME)
        yield from reader.take(ARGS)
        return name

    def _unusual_call(self, format: CallFormat, is_marked: bool) -> Waiting[bool]:
        """One with its keys in another order, say. It is held until it is whole."""
        reader, start = self._reader, self._reader.at
        # Unmarked JSON is more often an answer, which must not be held back.
        first_keys = [""] if is_marked else [f'"{key}"' for key in ("type", *_ARGUMENT_KEYS)]
        for key in first_keys:
            if self._misses < _MOST_MISSES and (yield from reader.take("{", key)):
                reader.at = start
                yield from reader.take("")
                yield from reader.json_object(None, format.closing)
                name, arguments = _read_call(reader.text[start : reader.at].strip())
                if self._is_tool(name, is_marked):
                    self._parts.append(Part("call", name, format.new_id()))
                    self._give("arguments", arguments)
                    return True
                self._misses += 1
                break
        reader.at = start
        return False

    def _is_tool(self, name: str, is_marked: bool) -> bool:
        # A client can tell the model that the tool it called does not exist.
        return bool(name) and (is_marked or name in self._markup.tool_names)


def _read_call(text: str) -> tuple[str, str]:
    """The name and the arguments, or no name if this is not a call."""
    try:
        call = json.loads(text)
        name, arguments = call.pop("name", None), call.pop("arguments", None)
        arguments = call.pop("parameters", {}) if arguments is None else arguments
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        is_call = isinstance(name, str) and isinstance(arguments, dict)
        if is_call and TOOL_NAME.fullmatch(name) and call.keys() <= {"type", "id"}:
            # Encoding refuses half of a surrogate pair, which no reply could carry.
            return name, json.dumps(arguments, ensure_ascii=False).encode().decode()
    except (ValueError, RecursionError):
        pass
    return "", ""
