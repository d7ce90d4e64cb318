"""From a request's bytes to its checked body, at a bounded cost."""

import json
import json.scanner
import re
from typing import Any, TypeVar

from pydantic import ValidationError

from treadle import InvalidRequestError
from treadle.text.structured.shapes import json_levels
from treadle_api.http.fields import Json, Object

_MAX_DEPTH = 128
_MAX_VALUES = 2_000_000
_MANY_VALUES = 50_000
_SURROGATE = re.compile("[\ud800-\udfff]")
_Object = TypeVar("_Object", bound=Object)


def parse_body(schema: type[_Object], raw: bytes) -> _Object:
    data = _read_json(raw)
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest is the one that was meant.
        problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
        missing = problem["type"] == "missing"
        field = _field_name(data, problem["loc"], missing)[:200] or None
        cause = problem["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(f"{field or 'The body'}: {cause}.", field) from None


class _SharingDecoder(json.JSONDecoder):
    """Slower than the one in C, which would hold the GIL, and so every stream, for seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _read_json(raw: bytes) -> Json:
    values = sum(map(raw.count, (b",", b":", b"[", b"{")))  # or fewer: strings may hold these too
    if values > _MAX_VALUES:
        raise InvalidRequestError(
            f"The body has over {_MAX_VALUES} commas, colons and opening brackets. Send less."
        )
    try:
        data = json.loads(raw, cls=_SharingDecoder if values > _MANY_VALUES else None)
    except RecursionError:
        raise _too_deep(None) from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON ({error}).") from None
    if not isinstance(data, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    for name, value in data.items():
        for depth, level in enumerate(json_levels(value), start=1):
            if depth > _MAX_DEPTH:
                raise _too_deep(name[:200])
            if any(type(v) is str and not v.isascii() and _SURROGATE.search(v) for v in level):
                message = f"{name[:200]} holds half of a surrogate pair. Send valid Unicode."
                raise InvalidRequestError(message, name[:200])
    return data


def _too_deep(field: str | None) -> InvalidRequestError:
    message = f"{field or 'The body'} is nested more than {_MAX_DEPTH} deep. Flatten it."
    return InvalidRequestError(message, field)


def _field_name(data: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """As in messages[0].content, without the names that pydantic gives a union's alternatives."""
    name = ""
    for step in location:
        if isinstance(data, list) and isinstance(step, int):
            name, data = f"{name}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (missing and step == location[-1])):
            name, data = f"{name}.{step}", data.get(step)
    return name.removeprefix(".")
