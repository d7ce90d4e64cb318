"""Structured output from a real engine. The random model obeys nothing but the grammar."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.support import models
from tests.support.chat_models import TOOLS, WEATHER

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = WEATHER["parameters"]


def choices(tiny, **body):
    response = tiny.post("chat/completions", messages=HELLO, n=4, seed=1, max_tokens=400, **body)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def test_parse_gives_the_model_that_was_asked_for(real):
    class Capital(pydantic.BaseModel):
        city: str
        continent: Literal["Europe", "Asia"]

    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    request = {"model": "smol", "messages": question, "temperature": 0, "response_format": Capital}
    whole = real.client().chat.completions.parse(**request).choices[0].message.parsed
    with real.client().chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole
    assert whole.city == "Paris"


def test_json_ends_even_if_the_model_wants_only_whitespace(tiny):
    bias = dict.fromkeys(map(str, models.byte_tokenizer().encode(" \n\t\r")), 100)
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    for choice in choices(tiny, response_format=format, logit_bias=bias):
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"guided_regex": r"\d{3}-[a-c]"}, r"[0-9]{3}-[a-c]"),
        ({"structured_outputs": {"choice": ["yes", "否"]}}, "yes|否"),
        ({"guided_grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"structured_outputs": {"grammar": 'start: "a" B\nB: /b{2}/'}}, "abb"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"92": 100}}, "{}"),
    ],
)
def test_vllms_fields(tiny, body, pattern):
    for choice in choices(tiny, **body):
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"
    [choice] = tiny.post("completions", prompt="a", seed=2, max_tokens=99, **body).json()["choices"]
    assert re.fullmatch(pattern, choice["text"])


def test_a_call_can_be_forced_on_a_model_that_knows_no_tools(tiny):
    named = {"type": "function", "function": {"name": "weather"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for tools, wanted in ((TOOLS, named), (TOOLS, allowed), (TOOLS[:1], "required")):
        for choice in choices(tiny, tools=tools, tool_choice=wanted, parallel_tool_calls=False):
            [call] = choice["message"]["tool_calls"]
            assert (call["function"]["name"], choice["finish_reason"]) == ("weather", "tool_calls")
            jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def strict(schema):
    named = {"name": "a", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (strict({"enum": [1, 2**60 + 1]}), "2^53"),
        (strict({"items": {"const": {"id": -(2**60) - 1}}}), "2^53"),
        (strict({"type": "integer", "minimum": 2**60 + 1}), "2^53"),
        ({"guided_choice": ["x"], "tools": TOOLS, "tool_choice": "required"}, "forces a call"),
        ({**strict({"not": {}}), "tools": TOOLS, "tool_choice": "required"}, "not"),
        ({"guided_regex": "ab", "stop_token_ids": [65]}, "needs none of the stop tokens"),
    ],
)
def test_what_would_not_hold_is_a_400(tiny, body, cause):
    response = tiny.post("chat/completions", messages=HELLO, **body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_largest_exact_integer_is_taken(tiny):
    schema = {"enum": [2**53 - 1]}
    for choice in choices(tiny, guided_json=schema):
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
