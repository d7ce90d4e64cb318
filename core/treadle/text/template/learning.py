"""Learns how a model writes calls and thoughts, from what its template makes of known ones."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from treadle.text.markup.formats import (
    CALL_FORMATS,
    MARKER,
    PYTHON_ARGUMENTS,
    THINKING_FORMATS,
    CallFormat,
    Keywords,
    Tags,
    Thinking,
    atoms,
    words,
)
from treadle.text.markup.parser import Markup, Parser
from treadle.text.markup.writer import Call, write_calls

# What the template writes for these calls, and the token with which it then ends the turn.
Write = Callable[[Sequence[Call]], tuple[str, str]]

CALL_IDS = ("probeid01", "probeid02")
_LESSON: list[Call] = [
    ("probe_first", {"alpha": "valueone", "beta": "valuetwo"}),
    ("probe_second", {"alpha": "valuethree", "beta": "valuefour"}),
]
_EXAM: list[Call] = [
    ("probe_second", {"alpha": "Two words", "count": 3, "flag": True, "items": ["a", "b"]}),
    ("probe_first", {"beta": "7"}),
]
_TYPES = {"alpha": "string", "beta": "string", "count": "integer", "flag": "boolean"}
PARAMETERS = {
    "type": "object",
    "properties": {
        **{name: {"type": kind, "description": "A value."} for name, kind in _TYPES.items()},
        "items": {"type": "array", "items": {"type": "string"}, "description": "Values."},
    },
    "required": [],
}
NAMES = [name for name, _ in _LESSON]
_MEMBERS = re.compile("(.*)alpha(.*)valueone(.*)beta\\2valuetwo(.*)", re.DOTALL)
_THOUGHT_TAG = re.compile(r"</((?:\w+[:_])?(?:think|thinking|thought|reasoning))>")


def learn_calls(write: Write, count: int) -> CallFormat | None:
    """A format that gives back the calls that the template writes, `count` in a turn."""
    lesson, end = write(_LESSON[:count])
    exam, _ = write(_EXAM[:count])
    lesson_without_ids, exam = (re.sub("|".join(CALL_IDS), "", text) for text in (lesson, exam))
    exact = [
        format
        for format in CALL_FORMATS
        if any(_is_written_as(lesson_without_ids, _LESSON[:count], f) for f in format.spellings)
    ]
    learned = _variation(write(_LESSON[:1])[0], lesson if count > 1 else "", end)
    for format in (*exact, *filter(None, [learned]), *CALL_FORMATS):
        # Mistral's two formats read each other's calls, so neither may stand in for the other.
        variants = tuple(each for each in format.variants if each.opening != format.opening)
        if _parsed(exam, replace(format, variants=variants)) == _EXAM[:count]:
            return format
    return None


def hinted_calls(prompt: str, has_token: Callable[[str], bool]) -> CallFormat | None:
    """For a template that shows tools and never writes a call: what its words or tokens suggest."""

    def misfit(format: CallFormat) -> tuple[int, int]:
        """Several formats have the same opening."""
        own = {word for word in words(" ".join(format.literals)) if len(word) > 1} - {format.end}
        return sum(word not in prompt for word in own), -len(own)

    named = [f for f in CALL_FORMATS if f.opening in prompt or (f.cue and f.cue in prompt)]
    if named:
        return min(named, key=misfit)
    return next((format for format in CALL_FORMATS if has_token(format.opening)), None)


def _is_written_as(text: str, calls: Sequence[Call], format: CallFormat) -> bool:
    written = write_calls(calls, format).strip()
    return text.strip() in (written, format.may_be_bare and written.removeprefix(format.opening))


def _parsed(text: str, format: CallFormat) -> list[Call] | None:
    markup = Markup(calls=format, tools=dict.fromkeys(NAMES, PARAMETERS))
    calls: list[list[str]] = []
    for part in Parser(markup).feed(text, is_last=True):
        if part.kind == "call":
            calls.append([part.text, ""])
        elif part.kind == "arguments":
            calls[-1][1] += part.text
    with suppress(ValueError):
        return [(name, json.loads(arguments)) for name, arguments in calls]
    return None


def _variation(one: str, two: str, end: str) -> CallFormat | None:
    """Whatever stands around the names and values that were put in must be the format."""
    head, found, rest = one.strip().partition(NAMES[0])
    if not found or CALL_IDS[0] in one or not (learned := next(_notations(rest), None)):
        return None
    after_name, notation, tail = learned
    first_call = (head + found + rest).removesuffix(tail)
    joint = None
    if (two := two.strip()).startswith(first_call) and NAMES[1] in two:
        joint = two[len(first_call) : two.index(NAMES[1])]

    opening = marker[0] if (marker := MARKER.match(head)) else head
    if not marker and (bracket := re.search(r"[\[{]", head)):
        opening = head[: bracket.start()].rstrip()
    closing = last if MARKER.fullmatch(last := "".join(atoms(tail)[-1:])) else ""
    head, tail = head.removeprefix(opening), tail.removesuffix(closing)
    before_name = head if joint is None else common_end(head, joint)
    after_arguments = tail if joint is None else common_start(tail, joint.removesuffix(before_name))
    return CallFormat(
        opening=opening,
        before=head.removesuffix(before_name),
        before_name=before_name,
        after_name=after_name,
        arguments=notation,
        after_arguments=after_arguments,
        between=joint and joint.removesuffix(before_name).removeprefix(after_arguments),
        after=tail.removeprefix(after_arguments),
        closing=closing,
        end=end,
        may_be_bare=not opening,
    )


def _notations(text: str) -> Iterator[tuple[str, Tags | Keywords | None, str]]:
    """What comes before the arguments, their notation, and what comes after them."""
    if not (match := _MEMBERS.fullmatch(text)):
        return
    before, assign, between, after = match.groups()
    if (start := re.search(r'\{\s*"$', before)) and (stop := re.match(r'"\s*\}', after)):
        yield before[: start.start()], None, after[stop.end() :]
    elif before.endswith("(") and after[1:2] == ")":
        yield before[:-1], PYTHON_ARGUMENTS, after[2:]
    elif before.endswith("{") and assign.startswith(":") and MARKER.fullmatch(quote := assign[1:]):
        notation = Keywords("{", ":", between.removeprefix(quote), "}", quote)
        yield before[:-1], notation, after.removeprefix(quote + "}")
    else:
        after_value = common_start(between, after)
        before_key = between.removeprefix(after_value)
        if all(map(str.strip, (before_key, assign, after_value))) and before.endswith(before_key):
            tags = Tags(before_key, assign, after_value)
            yield before.removesuffix(before_key), tags, after.removeprefix(after_value)


def known_thinking(template: str) -> Thinking | None:
    def is_in_template(format: Thinking) -> bool:
        cues = [format.cue] if format.cue else [format.opening.strip(), format.closing]
        return any(cue in template for cue in cues)

    return next(filter(is_in_template, THINKING_FORMATS), None)


def learn_thinking(before: str, after: str, plain: str) -> Thinking | None:
    """From the text before a thought and that between it and the answer.

    `plain` is what comes before an answer that has no thought.
    """
    openings, closing = list(MARKER.finditer(before)), MARKER.match(after := after.strip())
    if not (openings and closing):
        return None
    opening = before[openings[-1].start() :].rstrip()
    header = after[closing.end() :].strip()
    if plain.rstrip().endswith(opening) or (
        closing[0] in plain.partition(opening)[0] and not header
    ):
        return None  # they mark every turn
    if header and plain.rstrip().endswith(last := atoms(header)[-1]):
        return Thinking(opening, closing[0], (header, last), always_has_header=True)
    return Thinking(opening, closing[0], (header,) if header else ())


def mentioned_thinking(template: str) -> Thinking | None:
    """A template that never writes a thought may still name its tags, if only to strip it."""
    tag = _THOUGHT_TAG.search(template)
    return Thinking(f"<{tag[1]}>", tag[0]) if tag else None


def common_start(first: str, second: str) -> str:
    """In whole markers and words."""
    return "".join(_common(atoms(first), atoms(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_common(atoms(first)[::-1], atoms(second)[::-1])))


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))]
