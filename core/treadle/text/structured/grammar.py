"""The grammar of a whole reply: any thinking, then an answer or tool calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.errors import InvalidRequestError
from treadle.text.markup.formats import CallFormat
from treadle.text.markup.parser import AFTER_THINKING, Markup
from treadle.text.structured.checking import GrammarChecker
from treadle.text.structured.shapes import Shape, literal

_ANYTHING = "/(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class Rules:
    answer: Shape | None = None  # None allows any text
    calls: Mapping[str, Shape] = field(default_factory=dict)  # each tool's arguments
    must_call: bool = False
    one_call: bool = False


def reply_grammar(
    rules: Rules, markup: Markup, marker_ids: Mapping[str, int], checker: GrammarChecker
) -> str | None:
    """`marker_ids` has the markers that are tokens of their own."""
    shapes = {f"tool{index}": shape for index, shape in enumerate(rules.calls.values())}
    if rules.answer and not rules.must_call:
        shapes["answer"] = rules.answer
    elif rules.answer:
        _check_unused(rules.answer, checker)
    if not shapes:
        return None
    parts = [{"name": name, **shape.grammar} for name, shape in shapes.items()]

    def whole(marker_ids: Mapping[str, int]) -> str:
        lark = _Writer(marker_ids).write(rules, markup)
        return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})

    trials = [_trial(shape) for shape in shapes.values()]
    if not (rules.calls or markup.thinking):
        checker.check(trials)
        return trials[0][1]
    # The trial has no tokenizer, so its markers are spelled out.
    checker.check([*trials, ("tools" if rules.calls else trials[0][0], whole({}))])
    return whole(marker_ids)


def _check_unused(answer: Shape, checker: GrammarChecker) -> None:
    """OpenAI's clients keep their response_format while they force a call, so that one may stay."""
    if "json_schema" not in answer.grammar:
        raise InvalidRequestError(
            f"{answer.field} cannot hold, since tool_choice forces a call. Leave one of them out.",
            answer.field,
        )
    checker.check([_trial(answer)])


def _trial(shape: Shape) -> tuple[str, str]:
    return shape.field, json.dumps({"grammars": [shape.grammar]})


class _Writer:
    """Writes Lark. Whatever that allows, the parser must take apart as it was meant."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._ids = marker_ids
        self._lines: list[str] = []

    def write(self, rules: Rules, markup: Markup) -> str:
        thinking, start = markup.thinking, "body"
        if thinking:
            thought = f"{self._up_to('thought', thinking.closing)} {literal(AFTER_THINKING)}"
            opened = f"({self._marker(thinking.opening)} {thought})?"
            start = f"{thought if markup.starts_thinking else opened} body"
        body = self._body(rules, markup, markup.calls) if markup.calls else "@answer"
        return "\n".join([f"start: {start}", f"body: {body}", *self._lines])

    def _body(self, rules: Rules, markup: Markup, format: CallFormat) -> str:
        calls = self._calls(rules, format)
        at_once = calls if format.may_be_bare else f"{self._marker(format.opening)} {calls}"
        if rules.must_call:
            return at_once
        if rules.answer:
            return f"@answer | {at_once}"
        # Free text must not pass for the start of anything else.
        starts = [literal(markup.thinking.opening)] if markup.thinking else []
        starts += ['"{"', r"/\[\s*\{/"] if format.may_be_bare else []
        limit = rf" & ~(/\s*/ ({' | '.join(starts)}) {_ANYTHING})" if starts else ""
        self._lines.append(f"PROSE: {_without(format.opening)}{limit}")
        later = self._up_to("preamble", format.opening, limit)
        return f"PROSE | {later} {calls}" + (f" | {at_once}" if format.may_be_bare else "")

    def _calls(self, rules: Rules, format: CallFormat) -> str:
        """All the calls, from after the first opening."""
        each = [self._call(name, f"@tool{i}", format) for i, name in enumerate(rules.calls)]
        self._lines.append("call: " + " | ".join(each))
        opening, before, after = self._marker(format.opening), "", ""
        if format.is_list:
            before, between, after = r"/ ?\[/", '", "', '"]"'
        elif format.closing:
            before, after = r'"\n"', rf'"\n" {self._marker(format.closing)}'
            between = rf'{after} "\n" {opening} {before}'
        else:
            between = '"; "' if format.may_be_bare else opening
        more = "" if rules.one_call else f"({between} call)*"
        return f"{before} call {more} {after}"

    def _call(self, name: str, arguments: str, format: CallFormat) -> str:
        if format.name_first:
            return f"{literal(name)} {self._marker(format.name_first)} {arguments}"
        head = f'{{"name": "{name}", "{format.arguments_key}": '
        return f'{literal(head)} {arguments} "}}"'

    def _marker(self, marker: str) -> str:
        return f"<[{self._ids[marker]}]>" if marker in self._ids else literal(marker)

    def _up_to(self, name: str, marker: str, limit: str = "") -> str:
        """Any text, and then the marker."""
        if marker in self._ids:
            self._lines.append(f"{name.upper()}: {_without(marker)}{limit}")
            return f"{name.upper()} {self._marker(marker)}"
        self._lines.append(f"{name}[lazy]: {name.upper()}")
        self._lines.append(f"{name.upper()}: ({_ANYTHING} {literal(marker)}){limit}")
        return name


def _without(marker: str) -> str:
    return f"{_ANYTHING} & ~({_ANYTHING} {literal(marker)} {_ANYTHING})"
