"""Reads text that is still arriving.

Each method is a generator that yields while it waits for more. Code that is built on them reads as
if it had the whole text, so its result cannot depend on where that text was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]

_SPACE = re.compile(r"\s*")
_STRING_RUN = re.compile(r'[^"\\]*')
_OTHER_RUN = re.compile(r'[^"{}\[\]<]*')


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # may be set back, as far as the last cut
        self.has_ended = False

    def cut(self) -> str:
        """Takes away what has been read."""
        read, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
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

    def take(self, *literals: str) -> Waiting[bool]:
        """Reads these in turn, each after any whitespace; or else reads nothing."""
        start = self.at
        for literal in literals:
            yield from self.run(_SPACE)
            if not (yield from self.sees(literal)):
                self.at = start
                return False
            self.at += len(literal)
        return True

    def is_blank_to_the_end(self) -> Waiting[bool]:
        start = self.at
        yield from self.run(_SPACE)
        is_blank, self.at = self.at == len(self.text), start
        return is_blank

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        """Reads as many as there are. The pattern is of the form `[...]*`."""
        start = self.at
        while (yield from self.peek()) and self._skip(characters):
            pass
        return self.text[start : self.at]

    def pass_on(self, give: Callable[[str], None], until: str = "") -> Waiting[None]:
        """Gives the text away as it comes, up to `until` or the end."""
        while (yield from self.peek()):
            found = self.text.find(until[0], self.at) if until else -1
            self.at = len(self.text) if found < 0 else found
            give(self.cut())
            if found >= 0:
                if (yield from self.sees(until)):
                    return
                self.at += 1
        give(self.cut())

    def json_object(self, give: Callable[[str], None] | None, until: str = "") -> Waiting[None]:
        """Reads from "{" to its match, giving the text away as it comes if `give` is set.

        One whose brackets do not match ends at the tag `until`, or with the text.
        """
        depth, in_string = 0, False
        while char := (yield from self.peek()):
            if not self._skip(_STRING_RUN if in_string else _OTHER_RUN):
                if char == "<" and until and (yield from self.sees(until)):
                    return
                self.at += 1
                if char == "\\":
                    escaped = yield from self.peek()
                    self.at += len(escaped)
                in_string ^= char == '"'
                depth += (char in "{[") - (char in "}]")
            if give:
                give(self.cut())
            if depth == 0:
                return

    def _skip(self, characters: re.Pattern[str]) -> bool:
        start, match = self.at, characters.match(self.text, self.at)
        self.at = match.end() if match else start
        return self.at > start
