"""What a tool's schema says of an argument that is not written in JSON.

The parser and the grammar both ask here, so they agree on which strings are bare text.
"""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

DEFINITIONS = ("$defs", "definitions")
_NOTES = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("nullable", "$schema", "$comment", "$id", "x-guidance", *DEFINITIONS),
}
_TEXT_KEYWORDS = {"type", "enum", "minLength", "maxLength", "pattern"}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_STEPS = 256  # references may form a circle


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "")


def alternatives(schema: object, root: Schema) -> list[dict[str, Any]]:
    """Schemas with at most one type each, and no notes, any of which a value may fit."""
    found: list[dict[str, Any]] = []
    waiting = [schema]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return found
        each = waiting.pop(0)
        if not isinstance(each, Mapping):
            found.append({"not": {}} if each is False else {})
        elif split := _split(plain := {k: v for k, v in each.items() if k not in _NOTES}, root):
            waiting += split
        else:
            found.append(plain)
    return [{"allOf": [schema]}]


def _split(schema: dict[str, Any], root: Schema) -> list[object]:
    def each_of(keyword: str, parts: list[Any]) -> list[object]:
        others = {key: value for key, value in schema.items() if key != keyword}
        return [{**others, **part} if isinstance(part, Mapping) else others for part in parts]

    if isinstance(reference := schema.get("$ref"), str):
        home, _, name = reference.removeprefix("#/").partition("/")
        known = root.get(home) if home in DEFINITIONS else None
        return (
            each_of("$ref", [known[name]]) if isinstance(known, Mapping) and name in known else []
        )
    for keyword in ("anyOf", "oneOf", "allOf"):
        parts = schema.get(keyword)
        if isinstance(parts, list) and (keyword != "allOf" or len(parts) == 1):
            return each_of(keyword, parts)
    if "const" in schema:
        return each_of("const", [{"enum": [schema["const"]]}])
    if isinstance(kinds := schema.get("type"), list):
        if isinstance(values := schema.get("enum"), list):
            had = set(map(type_of, values))
            kinds = [kind for kind in kinds if types_of([{"type": kind}]) <= had]
        return each_of("type", [{"type": str(kind)} for kind in kinds])
    if kinds is None and isinstance(schema.get("enum"), list):
        kinds = dict.fromkeys(map(type_of, schema["enum"]))
        return each_of("type", [{"type": kind} for kind in kinds])
    return []


def types_of(choices: list[dict[str, Any]]) -> set[str]:
    """The empty string stands for any type."""
    kinds = {str(choice.get("type", "")) for choice in choices}
    return {"number" if kind == "integer" else kind for kind in kinds}


def is_text(choice: Schema) -> bool:
    """Whether it is a string whose limits a grammar can hold without JSON's quotes."""
    pattern = str(choice.get("pattern", "^$"))
    is_anchored = pattern.startswith("^") and pattern.endswith("$")
    return choice.get("type") == "string" and choice.keys() <= _TEXT_KEYWORDS and is_anchored


def is_bare(choices: list[dict[str, Any]]) -> bool:
    """Whether, between tags, its strings are bare text. If not, a grammar puts them in quotes."""
    others = [choice for choice in choices if choice.get("type") != "null"]
    return others == [{}] or (bool(others) and all(map(is_text, others)))


def property_of(schema: Schema, key: str) -> list[dict[str, Any]] | None:
    """The alternatives of a tool's parameter, if it has one by that name."""
    tables = (choice.get("properties") for choice in alternatives(schema, schema))
    found = [table[key] for table in tables if isinstance(table, Mapping) and key in table]
    return alternatives({"anyOf": found}, schema) if found else None
