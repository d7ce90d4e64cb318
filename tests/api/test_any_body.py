"""No field of the specification is dropped, and no body at all gives a 500."""

import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tests.support.chat_models import TOOLS, WEATHER
from tests.support.specification import events
from treadle_api.http.anthropic.body import CountBody, MessagesBody
from treadle_api.http.ollama import bodies as ollama
from treadle_api.http.openai.bodies import completions
from treadle_api.http.openai.responses.body import ResponsesBody

HELLO = [{"role": "user", "content": "hello"}]
CALL = {"name": "weather", "arguments": "{}"}
PART = {"type": "text", "text": "a"}
SAMPLING = {"temperature": 1, "stop": ["a"], "logit_bias": {"1": 1}, "cache_salt": "a"}
MESSAGES = [
    {"role": "user", "content": [PART], "name": "a"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "a"},
]
ITEMS = [
    {"role": "user", "content": [PART]},
    {"type": "reasoning", "summary": [PART]},
    {"type": "function_call", "call_id": "1", **CALL},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
    {"type": "custom_tool_call", "call_id": "2", "name": "a", "input": "a"},
    {"type": "additional_tools", "tools": [{"type": "namespace", "name": "a", "tools": [WEATHER]}]},
]
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
TURNS = [
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [PART]}]},
]
ANTHROPIC = {"system": [PART], "messages": [*HELLO, *TURNS], "tools": [{"name": "weather"}]}
OLLAMA = {"options": {"seed": 1, "stop": ["a"], "num_predict": 9, "top_k": 1}, "think": True}
CHAT = {"messages": MESSAGES, "tools": TOOLS, "chat_template_kwargs": {"a": 1}}
ROUTES = {
    "/v1/completions": (completions.CompletionBody, {"prompt": [[1]], "echo": True, **SAMPLING}),
    "/v1/chat/completions": (
        completions.ChatBody,
        {**CHAT, **SAMPLING, "response_format": {"type": "text"}, "structured_outputs": {}},
    ),
    "/v1/responses": (
        ResponsesBody,
        {"input": ITEMS, "tools": [{"type": "function", **WEATHER}], "metadata": {"a": "b"}}
        | {"text": {"format": {"type": "text"}}, "reasoning": {"effort": "none"}},
    ),
    "/v1/messages": (MessagesBody, {**ANTHROPIC, "thinking": {"type": "adaptive"}}),
    "/v1/messages/count_tokens": (CountBody, ANTHROPIC),
    "/api/chat": (ollama.ChatBody, {**OLLAMA, "messages": HELLO + MESSAGES[1:], "tools": TOOLS}),
    "/api/generate": (ollama.GenerateBody, {**OLLAMA, "prompt": "a"}),
    "/tokenize": (completions.TokenizeBody, CHAT),
    "/detokenize": (completions.DetokenizeBody, {"tokens": [1, 2]}),
}
ODD = [
    *(None, True, False, 0, 1, -1, 2, 299, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400),
    *(0.5, -0.0, 1e-320, 1e308, float("nan"), float("inf")),
    *("", "a", "\0", "\ud800", "\uffff", "\u202e😀\r\n", "{{ a }}", "<|im_end|>", "٣", "a" * 5000),
    *("required", "function", "assistant", "type", "name", '"\\ud800"', "[" * 3000),
]
VALUES = st.recursive(
    st.sampled_from(ODD),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(
            st.sampled_from([v for v in ODD if isinstance(v, str)]), values, max_size=3
        )
    ),
    max_leaves=4,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def check_answer(actor, route, body):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    response = actor.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), (body, response.text)
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    for text in events(response) if is_stream else response.content.decode().strip().split("\n"):
        value = json.loads(text, parse_constant=refuse)
        assert bool(value.get("error")) == (response.status_code != 200)
    return response.status_code


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_body_gives_a_500_or_invalid_json(actor, route, data):
    schema, valid = ROUTES[route]
    body = copy.deepcopy(valid)
    for _ in range(data.draw(st.integers(1, 2))):
        options = [*places(body), *((body, name) for name in schema.model_fields)]
        parent, key = options[data.draw(st.integers(0, len(options) - 1))]
        parent[key] = data.draw(VALUES)
    check_answer(actor, route, body)


@pytest.mark.parametrize("route", ROUTES)
def test_the_bodies_that_are_altered_start_out_valid(actor, route):
    assert check_answer(actor, route, ROUTES[route][1]) == 200


@pytest.mark.parametrize("value", [1e-320, 1e-45, 1e-38, 1e-7, 1])
def test_the_engine_takes_the_extremes_that_are_allowed(tiny, value):
    largest = {"seed": 2**64 - 1, "top_k": 2**31 - 1, "repetition_penalty": 0.01, "logprobs": 20}
    smallest = {"temperature": value, "top_p": value, "min_p": value, "logit_bias": {"0": 100}}
    response = tiny.post("completions", prompt="!\0\uffff", max_tokens=3, **largest, **smallest)
    assert response.json()["choices"][0]["text"] == "!!!"


HARMLESS = {
    *("user", "safety_identifier", "service_tier", "store", "storage_routing", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
    *("verbosity", "access_programs", "background_options", "image"),
}


@pytest.mark.parametrize(
    ("route", "specified"),
    [
        ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming),
        ("/v1/chat/completions", chat_create_params.CompletionCreateParamsStreaming),
        ("/v1/responses", response_create_params.ResponseCreateParamsStreaming),
    ],
)
def test_each_field_of_the_specification_is_read_or_refused(actor, route, specified):
    for name in specified.__annotations__:
        body = {**ROUTES[route][1], name: [["nonsense", 1]]}
        response = actor.http.post(route, json=body)
        if name in HARMLESS and (route, name) != ("/v1/responses", "store"):
            assert response.status_code == 200, name
        else:
            assert response.json()["error"]["param"].startswith(name)
