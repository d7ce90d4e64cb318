"""Writes calls as a model would, for a template that cannot and for the built-in prompt."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.text.markup.formats import CallFormat, Keywords, Tags

Call = tuple[str, Mapping[str, Any]]  # a tool's name and its arguments


def write_calls(calls: Sequence[Call], format: CallFormat) -> str:
    start, ending = format.opening + format.before, format.after + format.closing
    written = (
        f"{format.before_name}{name}{format.after_name}"
        f"{write_arguments(arguments, format.arguments)}{format.after_arguments}"
        for name, arguments in calls
    )
    between = f"{ending}\n{start}" if format.between is None else format.between
    return start + between.join(written) + ending


def write_arguments(arguments: Mapping[str, Any], notation: Tags | Keywords | None) -> str:
    if notation is None:
        return _json(dict(arguments))
    if isinstance(notation, Tags):
        return "".join(
            f"{notation.before_key}{key}{notation.after_key}"
            f"{value if isinstance(value, str) else _json(value)}{notation.after_value}"
            for key, value in arguments.items()
        )
    members = (f"{key}{notation.assign}{_value(each, notation)}" for key, each in arguments.items())
    return notation.opening + notation.separator.join(members) + notation.closing


def _value(value: object, notation: Keywords) -> str:
    if not notation.quote:  # Python
        return _json(value) if isinstance(value, str) else repr(value)
    if isinstance(value, str):
        return notation.quote + value + notation.quote
    if isinstance(value, Mapping):
        return write_arguments(value, notation)
    if isinstance(value, list):
        return "[" + notation.separator.join(_value(item, notation) for item in value) + "]"
    return _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
