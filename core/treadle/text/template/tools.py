"""A request's tools, in the forms in which a template or the built-in prompt shows them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.text.markup.formats import CallFormat
from treadle.text.markup.parameters import Schema, alternatives, types_of
from treadle.text.markup.writer import write_calls

Tool = Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}}
# Gemma's template takes parameters with these names for keywords, and does not show them.
KEYWORDS = ("description", "type", "properties", "required", "nullable")
_COMBINING = re.compile(r'"(\$ref|anyOf|oneOf|allOf)": ')
_INSIDES: dict[str, Schema] = {"array": {"items": {"type": "string"}}, "object": {"properties": {}}}
_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_PROMPT = """\
You have access to the following tools:
<tools>{tools}</tools>

If the user's request needs one or more of them, reply with the calls and no other text, \
in exactly this format:
{example}
If no tool is needed, or once you have the results, answer the user in plain words."""


def as_function(tool: Tool) -> Tool:
    """Models know only functions, so a custom tool becomes one that takes a single string."""
    if "custom" not in tool:
        return tool if "function" in tool else {"type": "function", "function": tool}
    custom, grammar = tool["custom"], grammar_of(tool)
    notes = [custom.get("description")]
    if grammar:
        notes.append(
            f"The input must fit this {grammar['syntax']} grammar:\n{grammar['definition']}"
        )
    function = {"name": custom["name"], "description": "\n\n".join(filter(None, notes))}
    return {"type": "function", "function": {**function, "parameters": _ONE_STRING}}


def grammar_of(tool: Tool) -> Mapping[str, str] | None:
    """A custom tool's `syntax` and `definition`."""
    return (tool.get("custom", {}).get("format") or {}).get("grammar") or None


def built_in_prompt(tools: Sequence[Tool], format: CallFormat) -> str:
    """For a template that does not show tools."""
    example = write_calls([("function_name", {"argument_name": "value"})], format)
    return _PROMPT.format(tools=json.dumps(list(tools), ensure_ascii=False), example=example)


def plainer_forms(
    tools: Sequence[Tool], shows_keywords: bool, shows_references: bool
) -> Iterator[list[Tool]]:
    """The tools as they were sent, and then in forms that fewer templates refuse."""
    sent = list(tools) if shows_keywords else [_with_keywords_told(tool) for tool in tools]
    sent = sent if shows_references else [_with_references_told(tool) for tool in sent]
    yield sent
    if sent:
        yield (filled := [_filled(tool) for tool in sent])
        yield [_flattened(tool) for tool in filled]


def _changed(tool: Tool, **fields: object) -> Tool:
    return {**tool, "type": "function", "function": {**tool["function"], **fields}}


def _properties(tool: Tool) -> Mapping[str, Any]:
    properties = (tool["function"].get("parameters") or {}).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _with_keywords_told(tool: Tool) -> Tool:
    hidden = {name: schema for name, schema in _properties(tool).items() if name in KEYWORDS}
    if not hidden:
        return tool
    return _changed(tool, description=_told(tool["function"], "It also takes", hidden))


def _with_references_told(tool: Tool) -> Tool:
    """pydantic writes one for each nested model and enum, and an anyOf for each optional field."""
    if not _COMBINING.search(json.dumps(tool["function"].get("parameters"))):
        return tool
    flat = _flattened(_filled(tool))
    kept = {k: v for k, v in _properties(tool).items() if not _COMBINING.search(json.dumps(v))}
    properties = {**_properties(flat), **kept}
    return _changed(flat, parameters={**flat["function"]["parameters"], "properties": properties})


def _filled(tool: Tool) -> Tool:
    function = tool["function"]
    parameters = {**_NO_PARAMETERS, **(function.get("parameters") or {})}
    return _changed(tool, description=function.get("description") or "", parameters=parameters)


def _flattened(tool: Tool) -> Tool:
    """Each parameter has one simple type, and the rest of its schema is told in words."""
    root = tool["function"]["parameters"]
    properties = {name: _flat(schema, root) for name, schema in _properties(tool).items()}
    required = root.get("required") or []
    parameters = {"type": "object", "properties": properties, "required": required}
    others = {key: value for key, value in root.items() if key not in parameters}
    description = _told(tool["function"], "Its schema also has", others)
    return _changed(tool, description=description, parameters=parameters)


def _flat(schema: object, root: Schema) -> dict[str, Any]:
    kind = min(types_of(alternatives(schema, root)) - {"", "null"}, default="string")
    own = schema if isinstance(schema, Mapping) else {}
    others = {key: value for key, value in own.items() if key != "description" and value != kind}
    inside = _INSIDES.get(kind, {})
    return {"type": kind, "description": _told(own, "Its schema has", others), **inside}


def _told(described: Mapping[str, Any], words: str, schema: Schema) -> str:
    more = f"{words}: {json.dumps(schema, ensure_ascii=False)}" if schema else ""
    return " ".join(filter(None, [str(described.get("description") or ""), more]))
