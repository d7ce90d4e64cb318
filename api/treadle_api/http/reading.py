"""From a request's bytes to its checked body, at a bounded cost."""

import json
import json.scanner
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from treadle import InvalidRequestError
from treadle.text.structured.shapes import json_levels

_MAX_DEPTH = 128
_MAX_VALUES = 2_000_000
_MANY_VALUES = 50_000
_MAX_FIELDS = 200
_SURROGATE = re.compile("[\ud800-\udfff]")

_Item = TypeVar("_Item")
Json = dict[str, Any]
SwitchedOff = Mapping[str, tuple[object, ...]]
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or each bad item costs an error


class Object(BaseModel):
    """A null counts as left out."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)
    # These cannot change a reply.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # These features do not exist here, so only the values that leave them off are accepted.
    switched_off: ClassVar[SwitchedOff] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError("It has too many fields")
        return {name: value for name, value in data.items() if not cls._is_idle(name, value)}

    @classmethod
    def _is_idle(cls, name: str, value: object) -> bool:
        if value is None:
            # There, null lifts the default limit.
            return not (name == "max_tokens" and name in cls.model_fields)
        return name in cls.ignored or value in cls.switched_off.get(name, ())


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
        if problem["type"] == "extra_forbidden":
            raise InvalidRequestError(f"{field} is not supported. Leave it out.", field) from None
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
