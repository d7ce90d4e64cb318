"""The grammar of a call's arguments, in the notation of its format.

Whatever part of a schema the notation cannot hold is written in JSON, which the parser reads in
any notation. So the arguments always fit the schema.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import regex_to_lark

from treadle.text.markup.formats import CallFormat, Keywords, Tags, words
from treadle.text.markup.parameters import DEFINITIONS, Schema, alternatives, is_bare, is_text
from treadle.text.structured.embedding import as_terminals, check_line_ends, in_json_string
from treadle.text.structured.lark import ANYTHING, Lark, either, without
from treadle.text.structured.shapes import Shape, literal

_KEY = r"[\w$@.-]+"
# Whatever the parser reads as one key in every notation, such as -i, größe or New York.
_ANY_KEY = r"""/[^\s<>:=,()\[\]{}"']+( [^\s<>:=,()\[\]{}"']+)*/"""
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PYTHON_WORDS = (("True", "boolean"), ("False", "boolean"), ("None", "null"))
_DEEPEST = 16


def arguments_rule(lark: Lark, format: CallFormat, shape: Shape) -> str:
    """`shape` is a schema, or the grammar of a custom tool's one string."""
    notation = format.arguments
    if "json_schema" not in shape.grammar:
        return _custom_input(lark, format, shape)
    schema, as_json = shape.grammar["json_schema"], lark.part
    [first, *others] = alternatives(schema, schema)
    # A reference to anything but a definition would point nowhere once the schema is taken apart.
    if (
        notation
        and not others
        and _is_keyed(first)
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    ):
        writer = _Writer(lark, format, schema)
        if isinstance(notation, Tags):
            return writer.tagged(first, notation)
        return writer.keywords(first, notation)
    if isinstance(notation, Keywords) and not notation.quote:
        return f"{literal(notation.opening)} {as_json(shape.grammar)} {literal(notation.closing)}"
    return as_json(shape.grammar)


def _custom_input(lark: Lark, format: CallFormat, shape: Shape) -> str:
    notation, given = format.arguments, shape.grammar["lark_grammar"]
    if isinstance(notation, Tags):
        start, end = f"{notation.before_key}input{notation.after_key}", notation.after_value
        banned = [end]
    elif notation and notation.quote:
        start = f"{notation.opening}input{notation.assign}{notation.quote}"
        end, banned = notation.quote + notation.closing, [notation.quote]
    else:
        start, end = ('(input="', '")') if notation else ('{"input": "', '"}')
        given, banned = in_json_string(given, shape.field), []
    if not (regular := as_terminals(given, lark.new_name().upper())):
        if not banned:  # it stands in a JSON string
            check_line_ends(shape.grammar["lark_grammar"], shape.field)
        return f"{lark.text(start)} {lark.part({'lark_grammar': given})} {lark.text(end)}"
    name, definitions = regular
    lark.include(definitions)
    return f"{lark.text(start)} {lark.up_to(end, without(banned, name))}"


def _is_keyed(choice: Schema) -> bool:
    """Whether it is an object that can be written member by member, with bare keys."""
    keys = [*choice.get("properties", ()), *choice.get("required", ())]
    is_simple = choice.get("type") == "object" and choice.keys() <= _OBJECT_KEYWORDS
    return is_simple and all(re.fullmatch(_KEY, key) for key in keys)


class _Writer:
    def __init__(self, lark: Lark, format: CallFormat, root: Schema) -> None:
        self._lark = lark
        self._format = format
        self._root = root
        self._values: dict[str, str] = {}

    def tagged(self, schema: Schema, tags: Tags) -> str:
        def member(key: str | None, value: object) -> str:
            text = self._lark.text
            if key is None:
                head = f"{text(tags.before_key)} {_ANY_KEY} {text(tags.after_key)}"
            else:
                head = text(tags.before_key + key + tags.after_key)
            return f"{head} {self._between_tags(value, tags)}"

        return self._members(schema, member, "")

    def keywords(self, schema: Schema, notation: Keywords, depth: int = 0) -> str:
        def member(key: str | None, value: object) -> str:
            head = f"{_ANY_KEY if key is None else literal(key)} {literal(notation.assign)}"
            if notation.quote:
                return f"{head} {self._quoted_by_marker(value, notation, depth + 1)}"
            return f"{head} {self._as_python(value)}"

        separator = literal(notation.separator)
        orders = [self._members(schema, member, separator)]
        if notation.quote:  # Gemma's template sorts the keys
            orders.append(self._members(schema, member, separator, is_sorted=True))
        return f"{literal(notation.opening)} {either(orders)} {literal(notation.closing)}"

    def _members(
        self,
        schema: Schema,
        member: Callable[[str | None, object], str],
        separator: str,
        is_sorted: bool = False,
    ) -> str:
        """Those that the schema names, in order; or any, if it names none."""
        lark, required = self._lark, schema.get("required", ())
        others = schema.get("additionalProperties", True)
        values = dict(schema.get("properties", {}))
        values.update((key, others) for key in required if key not in values)
        if not values and others is not False:
            each = lark.rule(member(None, others))
            return lark.rule(f"({each} ({separator} {each})*)?")
        keys = [key for key, value in values.items() if value is not False]
        first = later = lark.rule("")  # the members from here on, if none or some came before
        for key in reversed(sorted(keys, key=str.lower) if is_sorted else keys):
            each, may_lack = lark.rule(member(key, values[key])), key not in required
            first = lark.rule(f"{each} {later}" + (f" | {first}" if may_lack else ""))
            later = lark.rule(f"({separator} {each}){'?' if may_lack else ''} {later}")
        return first

    def _between_tags(self, schema: object, tags: Tags) -> str:
        lark, format = self._lark, self._format
        choices, end = alternatives(schema, self._root), tags.after_value
        if not is_bare(choices):
            return f"{self._as_python(schema)} {lark.text(end)}"
        tail = words(format.after_arguments + format.after + format.closing)[:1]
        markers = [end, tags.before_key, *tail]
        texts = ['"null"' if each.get("type") == "null" else _text(each) for each in choices]
        return lark.up_to(end, without(markers, either(texts)))

    def _as_python(self, schema: object) -> str:
        """JSON, though templates print a lone boolean or null as Python does."""
        choices = alternatives(schema, self._root)
        names = [word for word, kind in _PYTHON_WORDS if {} in choices or {"type": kind} in choices]
        return either([self._json(schema), *map(literal, names)])

    def _quoted_by_marker(self, schema: object, notation: Keywords, depth: int) -> str:
        if depth > _DEEPEST:
            return self._json(schema)
        if (key := json.dumps(schema)) not in self._values:
            # It is named before it is written, since it may hold itself.
            name = self._values[key] = self._lark.new_name()
            choices = alternatives(schema, self._root)
            choices = alternatives(_ANY_TYPE, self._root) if {} in choices else choices
            written = [self._one_quoted(choice, notation, depth) for choice in choices]
            self._lark.define(name, either(written))
        return self._values[key]

    def _one_quoted(self, choice: Schema, notation: Keywords, depth: int) -> str:
        lark, quote = self._lark, notation.quote
        if is_text(choice):
            return f"{lark.text(quote)} {lark.up_to(quote, without([quote], _text(choice)))}"
        if _is_keyed(choice):
            return self.keywords(choice, notation, depth)
        least, most = int(choice.get("minItems", 0)), choice.get("maxItems")
        is_array = choice.get("type") == "array" and choice.keys() <= _ARRAY_KEYWORDS
        if not is_array or most == 0 or choice.get("items") is False:
            return self._json(choice)
        item = self._quoted_by_marker(choice.get("items", True), notation, depth + 1)
        count = f"{{{max(0, least - 1)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f"({literal(notation.separator)} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _json(self, schema: object) -> str:
        own: dict[str, Any] = dict(schema) if isinstance(schema, Mapping) else {}
        shared = ("x-guidance", *(DEFINITIONS if '"$ref"' in json.dumps(own) else ()))
        own |= {key: self._root[key] for key in shared if key in self._root}
        return self._lark.part({"json_schema": own})


def _text(choice: Schema) -> str:
    """A string without quotes, as a terminal."""
    limits = []
    if "enum" in choice:
        limits.append(either(literal(each) for each in choice["enum"] if isinstance(each, str)))
    if "pattern" in choice:
        limits.append(f"/{regex_to_lark(choice['pattern'], 'dw')}/")
    if "minLength" in choice or "maxLength" in choice:
        least, most = int(choice.get("minLength", 0)), choice.get("maxLength")
        limits.append(f"/(?s:.{{{least},{'' if most is None else int(most)}}})/")
    return "(" + " & ".join(limits or [ANYTHING]) + ")"
