"""Takes a reply apart as it comes: thoughts, text and tool calls.

What looks like a call but is not one stays text. Only markers, a call's own punctuation and the
blank space around them are left out.
"""

import json
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from treadle.text.markup.arguments import block_markers, read_arguments, read_json, read_only_string
from treadle.text.markup.formats import HERMES, LLAMA, MARKER, CallFormat, Keywords, Thinking, words
from treadle.text.markup.parameters import Schema
from treadle.text.markup.reader import SPACE, Give, Reader, Waiting

Kind = Literal["reasoning", "text", "call", "arguments"]
TOOL_NAME = re.compile(r"[\w.:/-]*")
AFTER_THINKING = "\n\n"
_FENCE = "```"
_BRACKETS = re.compile(r"[\s\]}]*")
_UNUSUAL_STARTS = ('{"type": "function"', '{"arguments"', '{"parameters"')
_MOST_MISSES = 16  # each one reads ahead, perhaps to the end
_LONGEST_ASIDE = 80  # characters between a name and its arguments, such as an id or a content type


@dataclass(slots=True)
class Part:
    kind: Kind
    text: str  # a call's is its name; arguments belong to the last call
    call_id: str = ""
    offset: int = 0  # of a text part, in the reply as the model wrote it


@dataclass(frozen=True, kw_only=True)
class Markup:
    """What may appear in one reply."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt has the opening
    calls: CallFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of each
    custom_tools: Container[str] = ()  # their one string is given as it is, and not in JSON
    lone_tools: Container[str] = ()  # a reply that is only a call of these in JSON needs no marker
    must_call: bool = False
    one_call: bool = False

    @property
    def spellings(self) -> tuple[CallFormat, ...]:
        return self.calls.spellings if self.calls else ()

    @property
    def markers(self) -> set[str]:
        """Every part of its literals that may be a token of its own."""
        formats = (*filter(None, [self.thinking]), *self.spellings)
        literals = [literal for format in formats for literal in format.literals]
        return {*filter(None, map(str.strip, literals)), *MARKER.findall(" ".join(literals))}


class Parser:
    def __init__(self, markup: Markup) -> None:
        self.markup = markup
        self.is_thinking = markup.starts_thinking
        self._reader = Reader()
        self._parts: list[Part] = []
        self._misses = 0
        self._steps = self._reply()

    def feed(self, text: str, is_last: bool = False, is_cut_short: bool = False) -> list[Part]:
        """The parts that this text settles."""
        self._reader.text += text
        self._reader.has_ended, self._reader.is_cut_short = is_last, is_cut_short
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _give_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Part("reasoning", text))

    def _give_text(self, text: str) -> None:
        # Where a call is forced, text can only be the start of one that was cut short.
        if text and not self.markup.must_call:
            self._parts.append(Part("text", text, offset=self._reader.offset - len(text)))

    def _give_arguments(self, text: str) -> None:
        if text:
            self._parts.append(Part("arguments", text))

    def _reply(self) -> Waiting[None]:
        reader, thinking, calls = self._reader, self.markup.thinking, self.markup.calls
        footer = (yield from self._preface(thinking)) if thinking else ""
        if calls and not (calls.may_be_bare and (yield from self._calls(calls, is_marked=False))):
            yield from self._lone_calls(calls)
        openings = [format.opening.strip() for format in self.markup.spellings]
        while (yield from reader.peek()):
            if (yield from self._marked_calls()):
                continue
            if thinking and footer and (yield from self._footer(thinking)):
                footer = yield from self._preface(thinking)
                continue
            reader.at += 1
            yield from reader.until(*openings, footer, give=self._give_text)

    def _preface(self, thinking: Thinking) -> Waiting[str]:
        """Reads any thoughts, and the answer's header. Returns the footer that is then due."""
        reader, may_have_header = self._reader, thinking.always_has_header
        while (yield from self._thought(thinking)):
            may_have_header = True
            if not (thinking.next_message and (yield from reader.take(thinking.next_message))):
                break
        reader.cut()
        for header in thinking.headers if may_have_header else ():
            if (yield from reader.take(header)):
                reader.cut()
                return thinking.footer
        yield from self._drop_cut_header(thinking)
        return thinking.footer if thinking.always_has_header else ""

    def _drop_cut_header(self, thinking: Thinking) -> Waiting[None]:
        """One of several tokens, within which max_tokens fell."""
        reader = self._reader
        openings = [format.opening for format in self.markup.spellings if thinking.next_message]
        for header in (thinking.opening, thinking.next_message, *thinking.headers, *openings):
            if len(words(header)) > 1 and (yield from reader.is_next(words(header)[0])):
                yield from reader.take(header, or_its_start=True)
                if (yield from reader.peek()) or not reader.is_cut_short:
                    reader.at = 0
                reader.cut()

    def _thought(self, thinking: Thinking) -> Waiting[bool]:
        reader = self._reader
        if (yield from reader.take(thinking.opening)):
            self.is_thinking = True
            yield from reader.skip(thinking.opening[len(thinking.opening.rstrip()) :])
            reader.cut()
        if not self.is_thinking:
            return False
        ends = [thinking.closing, self.markup.calls.opening.strip() if self.markup.calls else ""]
        while (found := (yield from reader.until(*ends, give=self._give_reasoning))) not in (
            "",
            ends[0],
        ):
            if (yield from self._call_ends_thought(thinking)):
                break
        self.is_thinking = False
        if found == thinking.closing:
            reader.at += len(found)
            for newline in AFTER_THINKING:
                yield from reader.skip(newline)
        return True

    def _call_ends_thought(self, thinking: Thinking) -> Waiting[bool]:
        """A call in a thought is only a draft, unless the model never closes the thought."""
        reader, format, start = self._reader, self.markup.calls, self._reader.at
        assert format
        yield from reader.take(format.opening)
        yield from self._before_calls(format)
        if not (yield from self._head(format, is_marked=True)):
            reader.at = start + 1
            return False
        if (yield from reader.until(thinking.closing)) or reader.is_cut_short:
            return False
        reader.at = start
        return True

    def _footer(self, thinking: Thinking) -> Waiting[bool]:
        reader, start = self._reader, self._reader.at
        if (yield from reader.take(thinking.footer)):
            if (yield from reader.is_blank_to_the_end()):
                reader.at = len(reader.text)
                return True
            if thinking.always_has_header:
                yield from reader.take(thinking.next_message, or_its_start=True)
                return True
        reader.at = start
        return False

    def _marked_calls(self) -> Waiting[bool]:
        reader, start = self._reader, self._reader.at
        for format in self.markup.spellings:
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
            schema = self.markup.tools.get(name, {})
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

    def _lone_calls(self, format: CallFormat) -> Waiting[None]:
        """Reads the whole reply, if it is nothing but calls in JSON, perhaps in a code fence."""
        reader, start, tools = self._reader, self._reader.at, self.markup.lone_tools
        if is_fenced := (yield from reader.take(_FENCE)):
            yield from reader.run(TOOL_NAME)
        is_list, calls = (yield from reader.take("[")), []
        while (yield from self._may_be_lone_call()):
            calls.append((yield from self._whole_call(format)))
            yield from reader.take(",")
            if self.markup.one_call:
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

    def _may_be_lone_call(self) -> Waiting[bool]:
        reader, start = self._reader, self._reader.at
        if (yield from reader.take(HERMES.before_name)):
            name, reader.at = (yield from reader.run(TOOL_NAME)), start
            return name in self.markup.lone_tools
        for first in _UNUSUAL_STARTS:
            if (yield from reader.is_next(first)):
                return True
        return False

    def _whole_call(self, format: CallFormat) -> Waiting[tuple[str, str]]:
        start = self._reader.at
        yield from read_json(self._reader, None, block_markers(format))
        return _read_call(self._reader.text[start : self._reader.at].strip())

    @contextmanager
    def _new_call(self, name: str) -> Iterator[Give]:
        """Announces a call, and yields what takes its arguments in JSON."""
        assert self.markup.calls
        self._parts.append(Part("call", name, self.markup.calls.new_id()))
        if name not in self.markup.custom_tools:
            yield self._give_arguments
            return
        inner = Reader()
        steps = read_only_string(inner, self._give_arguments)

        def give(text: str) -> None:
            inner.text += text
            next(steps, None)

        yield give
        inner.has_ended = True
        give("")

    def _is_tool(self, name: str, is_marked: bool) -> bool:
        # A client can tell the model that the tool it called does not exist.
        return bool(name) and (is_marked or name in self.markup.tools)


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
