"""Builds a grammar in llguidance's Lark, rule by rule."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.text.structured.shapes import literal

ANYTHING = "/(?s:.*)/"
# The opposite of nothing. llguidance sees at once that no text can escape this, whereas with
# ANYTHING it would try each length that a string's maxLength allows.
_ANY_BYTES = "(~/[a&&b]/)"


class Lark:
    """Each method returns what may stand in a rule. The same thing is defined only once."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that are tokens of their own."""
        self._ids = marker_ids
        longest_first = sorted(marker_ids, key=lambda marker: (-len(marker), marker))
        self._tokens = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def whole(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def new_name(self) -> str:
        """For a rule that is defined later."""
        name = f"rule{len(self._names)}"
        return self._names.setdefault(name, name)

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def include(self, definitions: str) -> None:
        self._lines.append(definitions)

    def rule(self, body: str) -> str:
        return self._named("rule", body or '""')

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def part(self, grammar: Mapping[str, Any]) -> str:
        """A schema, or a grammar that the request gave."""
        if (key := json.dumps(grammar)) not in self._names:
            self._names[key] = f"@part{len(self._parts)}"
            self._parts.append({"name": self._names[key][1:], **grammar})
        return self._names[key]

    def text(self, text: str) -> str:
        return " ".join(map(self._piece, self._pieces(text)))

    def optional(self, text: str) -> str:
        return f"({self.text(text)})?" if text else ""

    def up_to(self, end: str, allowed: str) -> str:
        """Text that fits the terminal `allowed`, and then `end`.

        The lexer never goes back, so a spelled-out end must be in one terminal with that text.
        """
        first, *others = self._pieces(end)
        if first in self._ids:
            return f"{self.terminal(allowed)} {self.text(end)}"
        return " ".join([self.terminal(f"({allowed}) {literal(first)}"), *map(self._piece, others)])

    def _named(self, kind: str, body: str) -> str:
        if (key := f"{kind} {body}") not in self._names:
            self._names[key] = f"{kind}{len(self._names)}"
            self.define(self._names[key], body)
        return self._names[key]

    def _pieces(self, text: str) -> list[str]:
        return list(filter(None, self._tokens.split(text)))

    def _piece(self, piece: str) -> str:
        return f"<[{self._ids[piece]}]>" if piece in self._ids else literal(piece)


def either(choices: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(choices)) + ")"


def without(markers: Iterable[str], text: str = ANYTHING) -> str:
    """The terminal `text`, but never with one of these in it."""
    banned = [literal(marker.strip()) for marker in markers if marker.strip()]
    return f"{text} & ~({ANYTHING} {either(banned)} {_ANY_BYTES})" if banned else text
