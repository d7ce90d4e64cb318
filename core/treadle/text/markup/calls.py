"""Reads tool calls in any format, and in the ways in which models stray from their own."""

import json
import re
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager

from treadle.text.markup.arguments import block_markers, read_arguments, read_json
from treadle.text.markup.formats import HERMES, LLAMA, MARKER, CallFormat, Keywords, words
from treadle.text.markup.parameters import Schema
from treadle.text.markup.reader import SPACE, Give, Reader, Waiting

TOOL_NAME = re.compile(r"[\w.:/-]*")
_FENCE = "```"
_BRACKETS = re.compile(r"[\s\]}]*")
_UNUSUAL_STARTS = ('{"type": "function"', '{"arguments"', '{"parameters"')
_MOST_MISSES = 16  # each one reads ahead, perhaps to the end
_LONGEST_ASIDE = 80  # characters between a name and its arguments, such as an id or a content type


class CallReader:
    def __init__(
        self,
        reader: Reader,
        format: CallFormat,
        tools: Mapping[str, Schema],
        new_call: Callable[[str], AbstractContextManager[Give]],
    ) -> None:
        """`new_call` announces a call by its name, and yields what takes its arguments in JSON."""
        self._reader = reader
        self._format = format
        self._tools = tools
        self._new_call = new_call
        self._misses = 0

    def read_unmarked(self, lone_tools: Container[str], is_one: bool) -> Waiting[None]:
        """Reads the calls with which an answer starts, if it does so with no opening."""
        format = self._format
        if not (format.may_be_bare and (yield from self._calls(format, is_marked=False))):
            yield from self._lone_calls(lone_tools, is_one)

    def is_next(self) -> Waiting[bool]:
        """Whether an opening and the start of a call come next."""
        reader, start = self._reader, self._reader.at
        yield from reader.take(self._format.opening)
        yield from self._before_calls(self._format)
        head = yield from self._head(self._format, is_marked=True)
        reader.at = start
        return head is not None

    def read_marked(self) -> Waiting[bool]:
        """Reads an opening and the calls after it; or else nothing."""
        reader, start = self._reader, self._reader.at
        for format in self._format.spellings:
            is_marked = format.opening and (yield from reader.take(format.opening))
            if is_marked and (yield from self._calls(format, is_marked=True)):
                return True
            reader.at = start
        return False

    def _before_calls(self, format: CallFormat) -> Waiting[bool]:
        """Whether they are in a list, as they may be in any format."""
        if format.before.strip() not in ("", "["):
            yield from self._reader.take(format.before)
        return "[" not in format.before_name and (yield from self._reader.take("["))

    def _calls(self, format: CallFormat, is_marked: bool) -> Waiting[bool]:
        """Reads the calls that follow one opening; or nothing, if there is none."""
        reader, start = self._reader, self._reader.at
        is_list = yield from self._before_calls(format)
        # A bare name is a sign of a call only straight after an opening, or in a list of calls.
        in_own_list = is_list and "[" in format.before
        may_be_named = bool(format.before_name.strip()) or in_own_list
        if not (yield from self._call(format, is_marked, may_be_named or is_marked)):
            reader.at = start
            return False
        between = format.between or ""
        is_in_block = not (format.opening and format.opening in between)
        while True:
            end = reader.at
            for separator in (between if is_in_block else "", ",", ";"):
                if separator.strip() and (yield from reader.take(separator)):
                    break
            if not (yield from self._call(format, is_marked, may_be_named)):
                reader.at = end
                break
        yield from self._after_calls(format, is_list)
        return True

    def _after_calls(self, format: CallFormat, is_list: bool) -> Waiting[None]:
        reader = self._reader
        after = "]" if is_list else format.after if format.after.strip() != "]" else ""
        yield from reader.take(after, or_its_start=True)
        start = reader.at
        yield from reader.run(_BRACKETS)  # models often write one too many
        if not (format.closing and (yield from reader.take(format.closing, or_its_start=True))):
            reader.at = start
        yield from reader.take(format.end)
        if (yield from reader.is_blank_to_the_end()):
            reader.at = len(reader.text)
        reader.cut()

    def _call(self, format: CallFormat, is_marked: bool, may_be_named: bool) -> Waiting[bool]:
        """Streams the arguments of a call that starts in the usual way."""
        reader = self._reader
        if not (head := (yield from self._head(format, is_marked, may_be_named))):
            return (yield from self._unusual_call(format, is_marked))
        name, style = head
        reader.cut()
        with self._new_call(name) as give:
            schema = self._tools.get(name, {})
            if style is format:
                yield from read_arguments(reader, give, format, schema)
            else:
                yield from read_json(reader, give, block_markers(format))
        if style.after_arguments == "}" and (yield from reader.take(', "id": "')):  # Mistral's
            yield from reader.run(TOOL_NAME)
            yield from reader.take('"')
        yield from reader.take(style.after_arguments, or_its_start=True)
        return True

    def _head(
        self, format: CallFormat, is_marked: bool, may_be_named: bool = True
    ) -> Waiting[tuple[str, CallFormat] | None]:
        """Reads up to the arguments. Any model may fall back on the commonest style of call."""
        reader, start = self._reader, self._reader.at
        for style in (*([format] if may_be_named else []), HERMES, LLAMA):
            if (yield from reader.take(style.before_name)):
                yield from reader.run(SPACE)
                name = yield from reader.run(TOOL_NAME)
                if self._is_tool(name, is_marked) and (yield from self._after_name(style)):
                    return name, style
            reader.at = start
        return None

    def _after_name(self, style: CallFormat) -> Waiting[bool]:
        """Whether arguments follow."""
        reader, notation = self._reader, style.arguments
        if not (yield from reader.take(style.after_name)):
            if notation or not MARKER.fullmatch(last := words(style.after_name)[-1]):
                return False
            for _ in range(_LONGEST_ASIDE):
                if (yield from reader.skip(last)) or (yield from reader.peek()) in "{\n":
                    break
                reader.at += 1
        if notation is None or isinstance(notation, Keywords):
            return (yield from reader.is_next(notation.opening if notation else "{"))
        for following in (notation.before_key, style.after_arguments, style.closing, "{"):
            if following.strip() and (yield from reader.is_next(following)):
                return True
        return False

    def _unusual_call(self, format: CallFormat, is_marked: bool) -> Waiting[bool]:
        """One with its keys in another order, say. It is held until it is whole."""
        reader, start = self._reader, self._reader.at
        # Unmarked JSON is more often an answer, which must not be held back.
        for first in ("{",) if is_marked else _UNUSUAL_STARTS:
            if self._misses < _MOST_MISSES and (yield from reader.is_next(first)):
                name, arguments = yield from self._whole_call(format)
                if self._is_tool(name, is_marked):
                    with self._new_call(name) as give:
                        give(arguments or "{}")
                    return True
                self._misses += 1
                break
        reader.at = start
        return False

    def _lone_calls(self, tools: Container[str], is_one: bool) -> Waiting[None]:
        """Reads the whole reply, if it is nothing but calls in JSON, perhaps in a code fence."""
        reader, start = self._reader, self._reader.at
        if is_fenced := (yield from reader.take(_FENCE)):
            yield from reader.run(TOOL_NAME)
        is_list, calls = (yield from reader.take("[")), []
        while (yield from self._may_be_lone_call(tools)):
            calls.append((yield from self._whole_call(self._format)))
            yield from reader.take(",")
            if is_one:
                break
        yield from reader.take("]" * is_list + _FENCE * is_fenced, or_its_start=True)
        are_calls = calls and all(name in tools and arguments for name, arguments in calls)
        if not (are_calls and (yield from reader.is_blank_to_the_end())):
            reader.at = start
            return
        reader.at = len(reader.text)
        for name, arguments in calls:
            with self._new_call(name) as give:
                give(arguments)

    def _may_be_lone_call(self, tools: Container[str]) -> Waiting[bool]:
        reader, start = self._reader, self._reader.at
        if (yield from reader.take(HERMES.before_name)):
            name, reader.at = (yield from reader.run(TOOL_NAME)), start
            return name in tools
        for first in _UNUSUAL_STARTS:
            if (yield from reader.is_next(first)):
                return True
        return False

    def _whole_call(self, format: CallFormat) -> Waiting[tuple[str, str]]:
        start = self._reader.at
        yield from read_json(self._reader, None, block_markers(format))
        return _read_call(self._reader.text[start : self._reader.at].strip())

    def _is_tool(self, name: str, is_marked: bool) -> bool:
        # A client can tell the model that the tool it called does not exist.
        return bool(name) and (is_marked or name in self._tools)


def _read_call(text: str) -> tuple[str, str]:
    """The name and any arguments, or no name if this is not a call."""
    try:
        call = json.loads(text)
        name, arguments = call.pop("name", None), call.pop("arguments", None)
        arguments = call.pop("parameters", None) if arguments is None else arguments
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        is_call = isinstance(name, str) and isinstance(arguments, dict | None)
        if is_call and TOOL_NAME.fullmatch(name) and call.keys() <= {"type", "id"}:
            written = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
            # Encoding refuses half of a surrogate pair, which no reply could carry.
            return name, written.encode().decode()
    except (ValueError, RecursionError):
        pass
    return "", ""
