"""Finds the least that must be left out of a JSON schema for llguidance to enforce the rest.

What llguidance can enforce depends on its version, and on how keywords combine. So it is asked:
every keyword in doubt is left out, and then as many are put back as it will take.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MOST_COUNTED_CHARACTERS = 50_000  # llguidance's 250,000 states last for about 59,000
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Whether one of these can be enforced depends only on the others and the type beside it.
_SELF_CONTAINED = (
    *("format", "pattern", "minLength", "maxLength", *_BOUNDS, "multipleOf", "uniqueItems"),
)
# In the order in which they are put back, so of two that do not go together, the first stays.
_DOUBTFUL = (
    *("$schema", "$id", "$ref", "type", "discriminator", *_SELF_CONTAINED),
    *("patternProperties", "minProperties", "maxProperties", "oneOf"),
    *("contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "not", "if", "then", "else"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_KNOWN = {
    *(*_DOUBTFUL, *_COUNTS, *_NAMED_SCHEMAS, *_SCHEMAS),
    *("const", "enum", "required", "$anchor", "id", "title", "description", "default"),
}
# These forbid nothing. zod writes such a propertyNames for every record.
_NO_EFFECT: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
}
# pydantic's formats for a UUID of one version.
_UUIDS = tuple(f"uuid{version}" for version in range(1, 9))
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# An escape, a class of characters, the opening of a look-around, or any other character.
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)


def subschemas(root: Schema) -> Iterator[Schema]:
    """The places where a key is a keyword, and not a property's name or a part of some value."""
    waiting: list[object] = [root]
    seen = set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                waiting += value.values()
            elif keyword in _SCHEMAS:
                waiting += value if isinstance(value, list) else [value]
            elif keyword == "$ref" and _is_local(value):
                waiting.append(_target(root, value))


def tidy(root: Schema) -> None:
    """Rewrites what llguidance refuses for its spelling alone. The meaning stays the same."""
    for schema in subschemas(root):
        # llguidance refuses a key that it does not know beside a recursive reference. Beside a
        # oneOf it stays, as it makes llguidance follow the references to see if they overlap.
        combines = "oneOf" not in schema and not schema.keys().isdisjoint(_COMBINING)
        for keyword, value in list(schema.items()):
            # Clients in Go write null for a keyword that is not set.
            is_unset = value is None and keyword not in ("const", "default")
            is_note = combines and keyword not in _KNOWN and not isinstance(value, dict)
            if is_unset or is_note or value in _NO_EFFECT.get(keyword, ()):
                del schema[keyword]
            elif keyword in _COUNTS and isinstance(value, float) and value.is_integer():
                schema[keyword] = int(value)
        if schema.get("format") in _UUIDS and "pattern" not in schema:
            schema["pattern"] = _UUID.replace("V", schema.pop("format")[-1])


def remove_huge_integers(root: Schema) -> set[str]:
    """Returns their keywords. llguidance holds numbers as doubles, and would write a neighbour."""
    return _remove_over(root, ("const", "enum", *_BOUNDS), 2**53)


def remove_huge_lengths(root: Schema) -> set[str]:
    """Such a limit compiles, but a string that nears it uses up the lexer's states and fails."""
    return _remove_over(root, ("maxLength",), _MOST_COUNTED_CHARACTERS)


@dataclass(frozen=True)
class _Edit:
    schema: Schema
    keyword: str
    apply: Callable[[Schema, str], None]


def needed_edits(text: str, compiles: Callable[[Schema], bool]) -> frozenset[int]:
    """The numbers of the edits that a schema needs. There are none if no edits would help it."""
    edits = _edits(json.loads(text))
    needed = set(range(len(edits)))
    if not edits or compiles(json.loads(text)) or not compiles(relaxed(text, needed)[0]):
        return frozenset()

    def undo(groups: list[list[int]]) -> None:
        numbers = {number for group in groups for number in group}
        if compiles(relaxed(text, needed - numbers)[0]):
            needed.difference_update(numbers)
        elif half := len(groups) // 2:
            undo(groups[:half])
            undo(groups[half:])

    undo(_alike(edits))
    return frozenset(needed)


def relaxed(text: str, numbers: Collection[int]) -> tuple[Schema, set[str]]:
    """The schema after these edits, and the keywords that they touched."""
    root = json.loads(text)
    edits = _edits(root) if numbers else []
    chosen = [edits[number] for number in sorted(numbers, reverse=True)]
    for edit in chosen:
        edit.apply(edit.schema, edit.keyword)
    return root, {edit.keyword for edit in chosen}


def _edits(root: Schema) -> list[_Edit]:
    """Each only widens what the schema allows."""
    edits = []
    for schema in subschemas(root):
        for keyword, value in schema.items():
            if _is_doubtful(schema, keyword):
                edits.append(_Edit(schema, keyword, _remove))
            if keyword == "pattern" and isinstance(value, str):
                edits.append(_Edit(schema, keyword, _remove_look_arounds))
    return sorted(edits, key=lambda edit: _DOUBTFUL.index(edit.keyword))


def _alike(edits: Sequence[_Edit]) -> list[list[int]]:
    """Numbers of edits that stand or fall together, so that a hundred paths take one trial."""
    groups: dict[object, list[int]] = {}
    for number, edit in enumerate(edits):
        own = repr([edit.schema.get(keyword) for keyword in ("type", *_SELF_CONTAINED)])
        key = (edit.keyword, edit.apply, own) if edit.keyword in _SELF_CONTAINED else number
        groups.setdefault(key, []).append(number)
    return list(groups.values())


def _is_doubtful(schema: Schema, keyword: str) -> bool:
    if keyword == "type":  # beside a recursive reference
        return not schema.keys().isdisjoint(_COMBINING)
    return keyword in _DOUBTFUL and not (keyword == "$ref" and _is_local(schema[keyword]))


def _remove(schema: Schema, keyword: str) -> None:
    value = schema.pop(keyword)
    if keyword == "oneOf" and "anyOf" not in schema:
        schema["anyOf"] = value
    elif keyword == "oneOf" and isinstance(others := schema.setdefault("allOf", []), list):
        others.append({"anyOf": value})
    elif keyword == "patternProperties" and isinstance(value, dict):
        # The names that the patterns matched are additional now, and must still be allowed.
        options = [*value.values(), schema.get("additionalProperties", True)]
        schema["additionalProperties"] = {"anyOf": options}


def _remove_look_arounds(schema: Schema, keyword: str) -> None:
    """The rest of such a pattern, as pydantic writes for a Decimal, still says most of it."""
    kept, depth = [], 0
    for part in _REGEX_PART.findall(schema[keyword]):
        if depth:
            depth += part.startswith("(") - (part == ")")
        elif part.startswith("(?") or part in (r"\b", r"\B"):
            depth = part.startswith("(")
            kept.append("(?:)")  # for a quantifier that may follow
        else:
            kept.append(part)
    schema[keyword] = "".join(kept)


def _is_local(reference: object) -> bool:
    return isinstance(reference, str) and reference.partition("/")[0] == "#"


def _target(root: Schema, reference: str) -> object:
    place: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            place = place[int(key) if isinstance(place, list) else key]
    except (LookupError, TypeError, ValueError):
        return None  # llguidance says what is wrong with it
    return place


def _remove_over(root: Schema, keywords: Sequence[str], most: int) -> set[str]:
    def is_over(value: object) -> bool:
        if isinstance(value, dict | list):
            return any(map(is_over, value.values() if isinstance(value, dict) else value))
        return isinstance(value, int) and abs(value) > most

    removed = set()
    for schema in subschemas(root):
        for keyword in keywords:
            if is_over(schema.get(keyword)):
                del schema[keyword]
                removed.add(keyword)
    return removed
