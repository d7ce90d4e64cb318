"""The grammar of a whole reply: any thinking, then an answer or tool calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.errors import InvalidRequestError
from treadle.text.markup.formats import CallFormat, Thinking
from treadle.text.markup.parser import AFTER_THINKING, Markup
from treadle.text.structured.arguments import arguments_rule
from treadle.text.structured.checking import GrammarChecker
from treadle.text.structured.lark import ANYTHING, Lark, either, without
from treadle.text.structured.shapes import Shape, literal

_BARE_CALL = r"/(\[\s*)?\{/"
_BARE_LIST_OF_CALLS = r"/\[\s*[\w.:\/-]+\s*\(/"


@dataclass(frozen=True, kw_only=True)
class Rules:
    answer: Shape | None = None  # None allows any text
    calls: Mapping[str, Shape] = field(default_factory=dict)  # each tool's arguments


def reply_grammar(
    rules: Rules, markup: Markup, marker_ids: Mapping[str, int], checker: GrammarChecker
) -> str | None:
    """`marker_ids` has the markers that are tokens of their own."""
    shapes = list(rules.calls.values())
    if rules.answer and not markup.must_call:
        shapes.append(rules.answer)
    elif rules.answer:
        _check_unused(rules.answer, checker)
    if not shapes:
        return None
    trials = [_trial(shape) for shape in shapes]
    if not (rules.calls or markup.thinking):
        checker.check(trials)
        return trials[0][1]
    if markup.calls and markup.calls.arguments:
        checker.check(trials)  # the writer takes these schemas apart, so they must be sound
    # The trial has no tokenizer, so its markers are spelled out.
    spelled_out = _Writer(rules, markup, {}).write()
    checker.check([*trials, ("tools" if rules.calls else trials[0][0], spelled_out)])
    return _Writer(rules, markup, marker_ids).write()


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

    def __init__(self, rules: Rules, markup: Markup, marker_ids: Mapping[str, int]) -> None:
        self._rules = rules
        self._markup = markup
        self._lark = Lark(marker_ids)
        self._call_rules = {format: self._calls(format) for format in self._formats()}

    def write(self) -> str:
        lark, thinking = self._lark, self._markup.thinking
        if not thinking:
            return lark.whole(self._body(None))
        thought = f"{lark.up_to(thinking.closing, without([thinking.closing]))} "
        thought += f"{self._after_thought(thinking)} {self._body(thinking)}"
        if self._markup.starts_thinking:
            return lark.whole(thought)
        at_once = self._body(thinking if thinking.always_has_header else None)
        return lark.whole(f"{lark.text(thinking.opening.strip())} {thought} | {at_once}")

    def _after_thought(self, thinking: Thinking) -> str:
        """The parser drops two newlines here, so an answer that may start with one needs both."""
        answer = self._rules.answer
        if thinking.next_message:
            return self._lark.text(thinking.next_message)
        if answer and "json_schema" not in answer.grammar:
            return literal(AFTER_THINKING)
        return r"/\n{0,2}/" if answer or self._markup.must_call else ""

    def _body(self, framing: Thinking | None) -> str:
        """`framing` has the header and the footer, if the answer may have them."""
        lark, rules, markup = self._lark, self._rules, self._markup
        calls = self._call_rules
        at_once = [
            rule if format.may_be_bare else f"{lark.text(format.opening)} {rule}"
            for format, rule in calls.items()
        ]
        at_once += [
            f"{lark.text(format.opening)} {rule}"
            for format, rule in calls.items()
            if format.may_be_bare and format.opening
        ]
        if markup.must_call:
            return lark.rule(either(at_once))
        header = footer = ""
        if framing and framing.headers:
            header = either(map(lark.text, framing.headers)) + ("" if framing.next_message else "?")
            footer = framing.footer + framing.next_message
        if rules.answer:
            return lark.rule(either([f"{header} {lark.part(rules.answer.grammar)}", *at_once]))
        prose = self._prose()
        later = [f"{lark.up_to(format.opening, prose)} {rule}" for format, rule in calls.items()]
        ending = f"{lark.terminal(prose)} {lark.optional(framing.footer if framing else '')}"
        if footer:
            later.append(f"{lark.up_to(footer, prose)} {either(at_once)}")
        return lark.rule(either([f"{header} {either([ending, *later])}", *at_once]))

    def _formats(self) -> list[CallFormat]:
        """Where the openings are the same, the model is held to the template's own spelling."""
        formats = {format.opening: format for format in reversed(self._markup.spellings)}
        return list(reversed(formats.values()))

    def _prose(self) -> str:
        """Free text, which must not pass for the start of anything else."""
        thinking, formats = self._markup.thinking, self._markup.spellings
        starts = [literal(thinking.opening.strip())] if thinking else []
        for format in formats:
            starts += [_BARE_CALL] if format.may_be_bare else []
            starts += [_BARE_LIST_OF_CALLS] if format.may_be_bare and format.arguments else []
        limit = rf" & ~(/\s*/ {either(starts)} {ANYTHING})" if starts else ""
        return without(format.opening for format in formats) + limit

    def _calls(self, format: CallFormat) -> str:
        """All the calls, from after the first opening."""
        lark = self._lark
        each = (
            f"{lark.text(format.before_name + name + format.after_name)} "
            + arguments_rule(lark, format, shape)
            for name, shape in self._rules.calls.items()
        )
        call = lark.rule(f"{either(each)} {lark.text(format.after_arguments)}")
        is_one = self._markup.one_call or format.between is None
        more = "" if is_one else f"({lark.text(format.between or '')} {call})*"
        # SentencePiece models put a space after a marker.
        is_list = format.before == "[" and not format.may_be_bare
        before = r"/ ?\[/" if is_list else lark.text(format.before)
        return lark.rule(f"{before} {call} {more} {lark.text(format.after + format.closing)}")
