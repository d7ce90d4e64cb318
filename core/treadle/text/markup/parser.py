"""Takes a reply apart as it comes: thoughts, text and tool calls.

What looks like a call but is not one stays text. Only markers, a call's own punctuation and the
blank space around them are left out.
"""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from treadle.text.markup.arguments import read_only_string
from treadle.text.markup.calls import TOOL_NAME, CallReader
from treadle.text.markup.formats import MARKER, CallFormat, Thinking, words
from treadle.text.markup.parameters import Schema
from treadle.text.markup.reader import Give, Reader, Waiting

__all__ = ["AFTER_THINKING", "TOOL_NAME", "Markup", "Parser", "Part"]

Kind = Literal["reasoning", "text", "call", "arguments"]
AFTER_THINKING = "\n\n"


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
        literals = [literal for format in self.spellings for literal in format.literals]
        literals += self.thinking.literals if self.thinking else ()
        return {*filter(None, map(str.strip, literals)), *MARKER.findall(" ".join(literals))}


class Parser:
    def __init__(self, markup: Markup) -> None:
        self.markup = markup
        self.is_thinking = markup.starts_thinking
        self._reader = Reader()
        self._parts: list[Part] = []
        self._calls = markup.calls and CallReader(
            self._reader, markup.calls, markup.tools, self._new_call
        )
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
        reader, thinking, calls = self._reader, self.markup.thinking, self._calls
        footer = (yield from self._preface(thinking)) if thinking else ""
        if calls:
            yield from calls.read_unmarked(self.markup.lone_tools, self.markup.one_call)
        openings = [format.opening.strip() for format in self.markup.spellings]
        while (yield from reader.peek()):
            if calls and (yield from calls.read_marked()):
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
        is_due = thinking.always_has_header or (may_have_header and not thinking.headers)
        return thinking.footer if is_due else ""

    def _drop_cut_header(self, thinking: Thinking) -> Waiting[None]:
        """One of several tokens, within which max_tokens fell."""
        reader = self._reader
        openings = [format.opening for format in self.markup.spellings if thinking.next_message]
        for header in (thinking.opening, thinking.next_message, *thinking.headers, *openings):
            is_markup = len(words(header)) > 1 and (MARKER.match(header) or thinking.next_message)
            if is_markup and (yield from reader.is_next(words(header)[0])):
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
        while found := (yield from reader.until(*ends, give=self._give_reasoning)):
            if found == thinking.closing or (yield from self._call_ends_thought(thinking)):
                break
        self.is_thinking = False
        if found == thinking.closing:
            reader.at += len(found)
            for newline in AFTER_THINKING:
                yield from reader.skip(newline)
        return True

    def _call_ends_thought(self, thinking: Thinking) -> Waiting[bool]:
        """A call in a thought is only a draft, unless the model never closes the thought."""
        reader, start = self._reader, self._reader.at
        if not (self._calls and (yield from self._calls.is_next())):
            reader.at += 1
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

    @contextmanager
    def _new_call(self, name: str) -> Iterator[Give]:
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
