"""One schema, regex, list of choices or grammar, in llguidance's form."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from treadle.errors import describe
from treadle.sampling_params import SamplingParams
from treadle.text.structured.checking import GrammarChecker, cannot_enforce
from treadle.text.structured.relaxing import remove_huge_integers, tidy

_MAX_SCHEMA_DEPTH = 100
_MAX_CHARACTERS = 1_000_000
_MAX_GRAMMAR_CHARACTERS = 100_000  # GBNF is converted in Python
# One line, with at most one space after a comma or a colon: no token is spent on layout.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Shape:
    field: str  # the request's name for it
    grammar: dict[str, Any]


def answer_shape(
    params: SamplingParams, field: str | None, lenient: GrammarChecker | None = None
) -> Shape | None:
    if params.json_schema is not None:
        return json_shape(params.json_schema, field or "json_schema", lenient)
    if params.regex is not None:
        field = field or "regex"
        _check_text(params.regex, field, _MAX_CHARACTERS)
        lark = f"start: /{regex_to_lark(params.regex, 'dw')}/" if params.regex else 'start: ""'
    elif params.choice is not None:
        field = field or "choice"
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(literal, params.choice))
        _check_text(lark, field, _MAX_CHARACTERS)
    elif params.grammar is not None:
        field = field or "grammar"
        _check_text(params.grammar, field, _MAX_GRAMMAR_CHARACTERS)
        try:
            lark = any_to_lark(params.grammar)
        except Exception as error:
            raise cannot_enforce(field, describe(error)) from None
    else:
        return None
    return Shape(field, {"lark_grammar": lark})


def json_shape(
    schema: Mapping[str, Any], field: str, lenient: GrammarChecker | None = None
) -> Shape:
    """With `lenient`, what cannot be enforced is left out and logged, rather than refused."""
    if "x-guidance" in schema:  # it could have keywords ignored
        raise cannot_enforce(field, "x-guidance is not supported")
    if any(depth > _MAX_SCHEMA_DEPTH for depth, _ in enumerate(json_levels(schema))):
        raise cannot_enforce(field, f"it is nested more than {_MAX_SCHEMA_DEPTH} deep")
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise cannot_enforce(field, describe(error)) from None
    _check_text(text, field, _MAX_CHARACTERS)
    own = json.loads(text)
    tidy(own)
    if lenient:
        own = lenient.relax(own, field)
    elif huge := remove_huge_integers(own):
        raise cannot_enforce(field, f"its {min(huge)} has an integer beyond 2^53")
    return Shape(field, {"json_schema": {**own, "x-guidance": _LAYOUT}})


def literal(text: str) -> str:
    """The text as a string in Lark, which takes no raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_levels(value: object) -> Iterator[list[object]]:
    """The value, then all the keys and values in it, then all those in them, and so on."""
    level = [value]
    while level:
        yield level
        level = [child for parent in level for child in _children(parent)]


def _children(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return (*value, *value.values())
    return value if isinstance(value, list) else ()


def _check_text(text: str, field: str, most: int) -> None:
    if len(text) > most:
        raise cannot_enforce(field, f"it is over {most} characters long")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise cannot_enforce(field, "it holds half of a surrogate pair") from None
