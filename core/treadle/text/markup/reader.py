"""Reads text that is still arriving.

Each method is a generator that yields while it waits for more. Code that is built on them reads as
if it had the whole text, so its result cannot depend on where that text was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from treadle.text.markup.formats import words

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]
Give = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # may be set back, as far as the last cut
        self.offset = 0  # the length of all that has been cut
        self.has_ended = False
        self.is_cut_short = False  # it has ended, and not because the model was done

    def cut(self) -> str:
        """Takes away what has been read."""
        read, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        self.offset += len(read)
        return read

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def sees(self, literal: str) -> Waiting[bool]:
        while (next_text := self.text[self.at : self.at + len(literal)]) != literal:
            if self.has_ended or not literal.startswith(next_text):
                return False
            yield
        return True

    def skip(self, literal: str) -> Waiting[bool]:
        """Reads it, if it comes at once."""
        if is_next := (yield from self.sees(literal)):
            self.at += len(literal)
        return is_next

    def take(self, literal: str, or_its_start: bool = False) -> Waiting[bool]:
        """Reads it, with any blank space before each of its words; or else reads nothing.

        With `or_its_start`, it is enough that the text ends on the way.
        """
        start = self.at
        for word in words(literal):
            yield from self.run(SPACE)
            if not (yield from self.skip(word)):
                ends_here = or_its_start and self.has_ended and word.startswith(self.rest)
                self.at = len(self.text) if ends_here else start
                return ends_here
        return True

    def is_next(self, literal: str, or_its_start: bool = False) -> Waiting[bool]:
        """Whether `take` would succeed."""
        start = self.at
        is_next = yield from self.take(literal, or_its_start)
        self.at = start
        return is_next

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def is_blank_to_the_end(self) -> Waiting[bool]:
        start = self.at
        yield from self.run(SPACE)
        is_blank, self.at = self.at == len(self.text), start
        return is_blank

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        """Reads as many as there are. The pattern is of the form `[...]*`."""
        start = self.at
        while (yield from self.peek()):
            match = characters.match(self.text, self.at)
            if not (match and match[0]):
                break
            self.at = match.end()
        return self.text[start : self.at]

    def until(self, *literals: str, give: Give | None = None) -> Waiting[str]:
        """Reads up to one of these and returns it, or else reads to the end and returns "".

        If `give` is set, the text is given away as it comes.
        """
        literals = tuple(filter(None, literals))
        starts = re.compile("|".join(re.escape(literal[0]) for literal in literals) or r"(?!)")
        while True:
            found = starts.search(self.text, self.at)
            self.at = found.start() if found else len(self.text)
            if give:
                give(self.cut())
            if found:
                for literal in literals:
                    if (yield from self.sees(literal)):
                        return literal
                self.at += 1
            elif not (yield from self.peek()):
                return ""
