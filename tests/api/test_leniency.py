"""Requests as clients really send them, and the fields that vLLM's and older clients add."""

import contextlib
import json
import threading

import pytest

from tests.support import chat_models
from tests.support.chat_models import TOOLS, WEATHER
from tests.support.scripted import scripted_server
from tests.support.servers import wait_until
from tests.support.specification import events
from treadle.messages import Score
from treadle_api.http import logprobs

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "hello"}]
VALID = {
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "hello"},
    "/v1/messages": {"messages": HELLO},
    "/api/chat": {"messages": HELLO, "stream": False},
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PART = {"type": "text", "text": "hello", "tone": "warm"}
LENIENT = [
    (CHAT, {"keep_alive": "5m"}, "keep_alive"),
    (CHAT, {"messages": [{**HELLO[0], "id": "1"}]}, "messages[0].id"),
    (CHAT, {"messages": [{"role": "user", "content": [PART]}]}, "messages[0].content[0].tone"),
    (CHAT, {"verbosity": "low"}, "verbosity"),
    (CHAT, {"max_tokens": -1}, "max_tokens"),
    (CHAT, {"max_tokens": 32000}, "max_tokens"),
    (RESPONSES, {"client_metadata": {"a": "b"}}, "client_metadata"),
    (RESPONSES, {"tools": [{"type": "web_search", "external_web_access": False}]}, "tools[0].type"),
    (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
    (RESPONSES, {"reasoning": {"summary": "detailed"}}, "reasoning.summary"),
    ("/v1/messages", {"context_management": {"edits": []}}, "context_management"),
    ("/api/chat", {"options": {"novelty": 1}}, "options.novelty"),
]


@pytest.fixture(scope="module")
def strict():
    with chat_models.acting_server(strict_requests=True, force_include_usage=True) as server:
        yield server


def post(server, route=CHAT, **changes):
    return server.http.post(route, json={**VALID[route], **changes})


def choice_of(server, **changes):
    response = post(server, **changes)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@pytest.mark.parametrize(("route", "changes", "field"), LENIENT, ids=lambda v: ascii(v)[:30])
def test_what_loses_nothing_is_ignored_unless_requests_are_strict(
    actor, strict, route, changes, field
):
    assert post(actor, route).status_code == post(strict, route).status_code == 200
    wanted = actor.engine.job.prompt
    assert post(actor, route, **changes).status_code == 200
    assert actor.engine.job.prompt == wanted
    refused = post(strict, route, **changes)
    assert (refused.status_code, field in refused.text) == (400, True)


def test_each_ignored_name_is_logged_once_as_text_and_only_so_many(caplog):
    with chat_models.acting_server() as server:
        messages = [{**HELLO[0], "a\n\x1b[2J": "secret"}] * 2
        for _ in range(2):
            post(server, messages=messages, user="known to be harmless", **{"b" * 9000: 1})
        names = [line.split()[1] for line in caplog.messages]
        assert names == ["b" * 100, r"messages[].a\n\x1b[2J"]
        for batch in range(11):
            assert post(server, **{f"n{batch}_{n}": 1 for n in range(100)}).status_code == 200
    assert len(caplog.messages) == 1001
    assert "without a line" in caplog.messages[-1]
    assert "secret" not in caplog.text


def test_a_tool_needs_no_type_and_its_unknown_fields_do_not_reach_the_model(actor):
    choice_of(actor, tools=TOOLS[:1])
    wanted = actor.engine.job.prompt
    choice_of(actor, tools=[{"function": {**WEATHER, "colour": "red"}, "owner": "me"}])
    assert actor.engine.job.prompt == wanted


def test_functions_are_answered_with_a_function_call(actor):
    actor.engine.line = CALL
    choice = choice_of(actor, functions=[WEATHER], function_call={"name": "weather"})
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (call, "function_call")
    assert (choice["message"]["content"], "tool_calls" in choice["message"]) == (None, False)
    with actor.client.chat.completions.stream(
        model="tiny", messages=HELLO, functions=[WEATHER]
    ) as s:
        assert s.get_final_completion().choices[0].message.function_call.model_dump() == call


def test_a_chat_takes_custom_tools(actor):
    actor.engine.line = (
        '<tool_call>\n{"name": "say", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    )
    tools = [{"type": "custom", "custom": {"name": "say"}}]
    message = choice_of(actor, tools=tools)["message"]
    [call] = message["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "say", "input": "a\nb"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
    choice_of(actor, tools=tools, messages=[*HELLO, message, result])
    assert actor.engine.line in actor.engine.loaded.decode(actor.engine.job.prompt)


def test_a_choice_names_the_stop_that_ended_it(actor, tiny):
    actor.engine.line = "abc"
    for stop, content, reason in (("", "abc", None), (["", "b"], "a", "b")):
        choice = choice_of(actor, stop=stop)
        assert (choice["message"]["content"], choice["stop_reason"]) == (content, reason)
    body = {"prompt": "a", "logit_bias": {"7": 100}, "stop_token_ids": [7]}
    assert tiny.post("completions", **body).json()["choices"][0]["stop_reason"] == 7


def test_vllms_limits_on_tokens_reach_the_engine(actor, tiny):
    choice_of(actor, priority=-3, thinking_token_budget=5, reasoning_effort="ultra")
    assert (actor.engine.job.priority, actor.engine.job.thinking_budget.tokens) == (-3, 5)
    allowed = actor.engine.loaded.encode("xyz")
    body = {"prompt": "a", "allowed_token_ids": allowed, "bad_words": ["y"], "seed": 1}
    body |= {"temperature": 50, "max_tokens": 40}
    assert set(tiny.post("completions", **body).json()["choices"][0]["text"]) == {"x", "z"}


def test_minus_one_asks_for_all_the_alternatives_that_the_server_gives(tiny):
    body = {"messages": HELLO, "max_tokens": 1, "top_logprobs": -1}
    [choice] = tiny.post("chat/completions", **body, logprobs=True).json()["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 20
    assert tiny.post("chat/completions", **body).json()["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("size", [1, 1000])
def test_logprobs_spell_the_content_and_not_the_thought_or_the_calls(actor, size, monkeypatch):
    actor.engine.line, actor.engine.size = f"<think>Hm.</think>\n\nWait.{CALL}", size
    monkeypatch.setattr(actor.engine, "submit", scoring(actor.engine.submit))
    body = {"tools": TOOLS, "logprobs": True, "include_reasoning": False}
    chunks = events(post(actor, **body, stream=True))
    choices = [choice_of(actor, **body)], [json.loads(each)["choices"][0] for each in chunks]
    for parts in choices:
        assert "".join(e["token"] for part in parts for e in part["logprobs"]["content"]) == "Wait."


def scoring(submit):
    @contextlib.contextmanager
    def scored(jobs):
        with submit(jobs) as updates:
            for _ in range(updates.qsize()):
                update = updates.get_nowait()
                update.scores = [Score(-1, [])] * len(update.tokens)
                updates.put_nowait(update)
            yield updates

    return scored


def test_a_base_url_may_lack_v1(actor):
    for route in (CHAT, RESPONSES):
        assert actor.http.post(route.removeprefix("/v1"), json=VALID[route]).status_code == 200
    assert (
        actor.http.post("/completions", json={"prompt": "a"}).json()["choices"][0]["text"] == "ok"
    )
    assert actor.http.get("/models").json() == actor.http.get("/v1/models").json()


def test_usage_can_be_forced_into_streams(strict):
    chunks = [json.loads(event) for event in events(post(strict, stream=True))]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3, 3]


def test_the_logprobs_that_are_held_are_bounded_for_a_request_and_for_all(monkeypatch):
    monkeypatch.setattr(logprobs, "MAX_HELD", 22 * 150)
    body = {"prompt": "a" * 100, "echo": True, "logprobs": 20, "stream": True}
    with scripted_server(chat_models.frontend(chat_models.load())) as server:

        def error_of(**changes):
            response = server.http.post("/v1/completions", json={**body, **changes})
            return response.status_code, response.json()["error"]["param"]

        assert error_of(n=2) == error_of(prompt=["a" * 100] * 2) == (400, "logprobs")
        assert error_of(prompt="a" * 200, echo=False, stream=False) == (400, "logprobs")
        server.engine.is_held = True
        for _ in range(2):  # the second time, the first has given its share back
            with server.http.stream("POST", "/v1/completions", json=body) as first:
                assert (first.status_code, error_of()) == (200, (429, None))
            wait_until(lambda: not server.service.open_requests)


def test_large_requests_whose_clients_have_left_are_never_tokenized(monkeypatch):
    frontend, go_on, read = chat_models.frontend(chat_models.load()), threading.Event(), []

    def encode(text, *arguments, **options):
        read.append(text[0])
        assert go_on.wait(60)
        return [1]

    def send(letter):
        body, connection = json.dumps({"prompt": letter * 200_000}).encode(), server.connect()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n"
        connection.sendall(head % len(body) + body)
        return connection

    monkeypatch.setattr(frontend, "encode", encode)
    with scripted_server(frontend) as server, send("a"), send("a"):
        wait_until(lambda: len(read) == 2)  # both threads are busy
        with send("b"), send("b"):
            wait_until(lambda: server.service.open_requests == 4)
        wait_until(lambda: server.service.open_requests == 2)
        go_on.set()
        with send("c") as last:
            assert last.recv(12) == b"HTTP/1.1 200"
    assert read == ["a", "a", "c"]
