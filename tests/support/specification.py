"""The SDK's types are generated from OpenAI's specification, and stand for it here."""

import functools
import json

import pydantic

_VLLM_FIELDS = {"reasoning", "reasoning_content", "stop_reason"}
_adapter = functools.cache(pydantic.TypeAdapter)


def conforming(kind, text):
    """The JSON's value, if it has every field that `kind` requires, well typed, and no other."""
    _check_no_extras(_adapter(kind).validate_json(text, strict=True))
    return json.loads(text)


def events(response):
    """The data of a stream's events."""
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    return [line[6:] for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


def _check_no_extras(value):
    if isinstance(value, pydantic.BaseModel):
        assert set(value.model_extra or ()) <= _VLLM_FIELDS, type(value)
        value = list(value.__dict__.values())
    for item in value if isinstance(value, list) else ():
        _check_no_extras(item)
