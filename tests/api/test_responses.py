import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chat_models import WEATHER
from tests.support.specification import conforming, events

TOOL = {"type": "function", **WEATHER}
ARGUMENTS = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'


def without_ids(response):
    names = ("id", "call_id", "created_at", "completed_at")
    return json.loads(
        json.dumps(response), object_hook=lambda o: {k: v for k, v in o.items() if k not in names}
    )


@pytest.mark.parametrize("size", [1, 1000])
def test_the_events_conform_and_add_up_to_the_whole_response(actor, size):
    actor.engine.line, actor.engine.size = f"<think>Hm.</think>\n\nWait.{CALL}\n{CALL}Done.", size
    body = {"input": "hi", "tools": [TOOL], "instructions": "Be brief.", "metadata": {"a": "b"}}
    whole = conforming(Response, actor.http.post("/v1/responses", json=body).text)
    stream = actor.http.post("/v1/responses", json={**body, "stream": True})
    seen = [conforming(ResponseStreamEvent, event) for event in events(stream)]

    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    assert (seen[0]["type"], seen[-1]["type"]) == ("response.created", "response.completed")
    assert without_ids(seen[-1]["response"]) == without_ids(whole)
    items = seen[-1]["response"]["output"]
    kinds = ["reasoning", "message", "function_call", "function_call", "message"]
    assert [item["type"] for item in items] == kinds
    assert [e["item"] for e in seen if e["type"] == "response.output_item.done"] == items
    for item, text in zip(items, ["Hm.", "Wait.", ARGUMENTS, ARGUMENTS, "Done."], strict=True):
        deltas = [e["delta"] for e in seen if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"]) == text
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == 3
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == 5


def test_its_output_goes_back_in_as_the_same_chat_would(actor):
    actor.engine.line = f"<think>Hm.</think>\n\nWait.{CALL}"
    question = {"role": "user", "content": [{"type": "input_text", "text": "hi"}]}
    with actor.client.responses.stream(model="tiny", input=[question], tools=[TOOL]) as stream:
        output = stream.get_final_response().output
    call_id = output[-1].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "sunny"}
    actor.client.responses.create(
        model="tiny", instructions="a", input=[question, *output, result], tools=[TOOL]
    )
    call = {"id": call_id, "function": {"name": "weather", "arguments": json.loads(ARGUMENTS)}}
    meant = [
        {"role": "system", "content": "a"},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "sunny", "tool_call_id": call_id},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    wanted = actor.engine.loaded.apply_chat_template(meant, tools, add_generation_prompt=True)
    assert actor.engine.job.prompt == wanted["input_ids"]


def test_a_response_that_is_cut_short_or_fails_says_so(actor):
    actor.engine.line = "abc"
    body = {"input": "hi", "max_output_tokens": 2, "stream": True}
    last = conforming(ResponseStreamEvent, events(actor.http.post("/v1/responses", json=body))[-1])
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert last["response"]["output"][0]["status"] == "incomplete"

    actor.engine.error = "It broke."
    last = conforming(ResponseStreamEvent, events(actor.http.post("/v1/responses", json=body))[-1])
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "It broke.")
    with pytest.raises(openai.APIError, match="It broke"):
        list(actor.client.responses.create(model="tiny", input="hi", stream=True))


def test_text_and_logprobs_are_those_of_a_chat(real):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    shared = {"model": "smol", "temperature": 0, "top_logprobs": 2}
    [choice] = (
        real.client().chat.completions.create(messages=question, logprobs=True, **shared).choices
    )
    response = conforming(Response, real.post("responses", input=question, **shared).text)
    [content] = response["output"][0]["content"]
    assert content["text"] == choice.message.content
    wanted = choice.logprobs.content[:-1]  # the end token has no text
    assert [entry["token"] for entry in content["logprobs"]] == [entry.token for entry in wanted]
    got = [entry["top_logprobs"][1]["logprob"] for entry in content["logprobs"]]
    assert got == pytest.approx([entry.top_logprobs[1].logprob for entry in wanted], abs=1e-3)


def test_structured_output_and_forced_calls(tiny):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    shared = {"model": "tiny", "input": "hi", "max_output_tokens": 200}
    with tiny.client().responses.stream(text_format=Verdict, **shared) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
    choice = {"type": "function", "name": "Verdict"}
    tools = [TOOL, openai.pydantic_function_tool(Verdict)]
    [call] = tiny.client().responses.parse(tools=tools, tool_choice=choice, **shared).output
    assert isinstance(call.parsed_arguments, Verdict)


@pytest.mark.parametrize(("stop", "status"), [("Oslo", "incomplete"), ("</tool", "completed")])
def test_a_call_that_a_stop_string_cuts_is_incomplete(actor, stop, status):
    actor.engine.line = CALL
    body = {"input": "hi", "tools": [TOOL], "stop": [stop]}
    response = actor.http.post("/v1/responses", json=body).json()
    assert (response["status"], response["output"][0]["status"]) == (status, status)


def test_unicodes_line_breaks_do_not_cut_an_event(actor):
    actor.engine.line, actor.engine.size = "a\u0085b\u2028c\u2029d", 1000
    hello = [{"role": "user", "content": "hi"}]
    for route, body in (("responses", {"input": hello}), ("chat/completions", {"messages": hello})):
        stream = actor.http.post(f"/v1/{route}", json={**body, "stream": True})
        assert stream.text.splitlines() == stream.text.split("\n")[:-1]
        assert json.dumps(actor.engine.line) in stream.text


def test_codexs_tools_are_called_by_their_own_names_and_go_back_in(actor):
    patch = {"type": "custom", "name": "patch", "format": {"type": "text"}}
    namespace = {"type": "namespace", "name": "net", "description": "Online.", "tools": [TOOL]}
    added = {"type": "additional_tools", "role": "developer", "tools": [patch]}
    custom_call = '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\n\\"b"}}\n</tool_call>'
    actor.engine.line = f"{CALL.replace('weather', 'net__weather')}\n{custom_call}"
    tools, question = [namespace, {"type": "web_search"}], {"role": "user", "content": "hi"}
    body = {"input": [added, question], "tools": tools, "client_metadata": {"a": "b"}}
    stream = actor.http.post("/v1/responses", json={**body, "stream": True})
    seen = [conforming(ResponseStreamEvent, event) for event in events(stream)]
    output = seen[-1]["response"]["output"]
    assert without_ids(output) == [
        {"type": "function_call", "namespace": "net", "name": "weather"}
        | {"arguments": ARGUMENTS, "status": "completed"},
        {"type": "custom_tool_call", "name": "patch", "input": 'a\n"b'},
    ]
    for kind in ("added", "done"):
        told = [e["item"]["id"] for e in seen if e["type"] == f"response.output_item.{kind}"]
        assert told == [item["id"] for item in output]
    deltas = [e["delta"] for e in seen if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == 'a\n"b'

    parts = [{"type": "input_text", "text": text} for text in ("sun", "wind")]
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": parts}
        for item in output
    ]
    actor.http.post("/v1/responses", json={**body, "input": [added, question, *output, *results]})
    prompt = actor.engine.loaded.decode(actor.engine.job.prompt)
    assert (prompt.count("net__weather"), prompt.count("sun\nwind")) == (2, 2)
    assert ("Online." in prompt, custom_call in prompt, "web_search" in prompt) == (
        True,
        True,
        False,
    )


def test_a_custom_tools_grammar_holds_on_a_random_model(tiny):
    format = {"type": "grammar", "syntax": "lark", "definition": 'start: "add " /[0-9]{3}/'}
    [call] = (
        tiny.client()
        .responses.create(
            model="tiny",
            input="hi",
            tools=[TOOL, {"type": "custom", "name": "edit", "format": format}],
            tool_choice={"type": "custom", "name": "edit"},
            max_output_tokens=200,
        )
        .output
    )
    assert re.fullmatch(r"add \d{3}", call.input)


def test_instructions_and_every_developer_message_reach_the_model(actor):
    texts = {"developer": "second", "user": "third", "system": "fourth"}
    items = [{"role": role, "content": text} for role, text in texts.items()]
    actor.client.responses.create(model="tiny", instructions="first", input=items)
    prompt = actor.engine.loaded.decode(actor.engine.job.prompt)
    assert re.findall("first|second|third|fourth", prompt) == ["first", *texts.values()]


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(actor):
    items = [{"role": "developer", "content": "Be brief."}]
    for letter in "ABCDE":
        items += [
            {"role": "user", "content": letter * 1000},
            {"role": "assistant", "content": "ok"},
        ]
    body = {"input": items[:-1], "truncation": "auto"}
    assert actor.http.post("/v1/responses", json=body).status_code == 200
    prompt = actor.engine.loaded.decode(actor.engine.job.prompt)
    assert re.findall(r"Be brief|([A-E])\1{999}", prompt) == ["", "C", "D", "E"]
    too_long = actor.http.post("/v1/responses", json={**body, "input": "a" * 5000})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


def test_codex_is_told_of_a_full_context_by_a_failed_stream(actor):
    body, headers = {"input": "a" * 5000, "stream": True}, {"originator": "codex_cli_rs"}
    last = json.loads(events(actor.http.post("/v1/responses", json=body, headers=headers))[-1])
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
