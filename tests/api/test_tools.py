"""Tool calls, thinking, and the prompts of conversations that hold them."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support import chat_models
from tests.support.chat_models import TOOLS
from tests.support.specification import conforming, events

HELLO = [{"role": "user", "content": "hello"}]
OSLO = '{"city": "Ôslo"}'
CALLS = (
    f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>'
)


def chat(actor, **body):
    return actor.http.post("/v1/chat/completions", json={"messages": HELLO, **body})


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("text", ["", "Let me see.\n"])
def test_parallel_calls_stream_as_they_come_whole(actor, size, text):
    actor.engine.line, actor.engine.size = f"<think>Hm.</think>\n\n{text}{CALLS}", size
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "n": 2}
    whole = actor.client.chat.completions.create(**request)
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    with actor.client.chat.completions.stream(**{**request, "tools": strict}) as stream:
        joined = stream.get_final_completion()
    wanted = ("Hm.", text or None, [("weather", OSLO), ("weather_now", "{}")], "tool_calls")
    choices = whole.choices + joined.choices
    assert list(map(summary, choices)) == [wanted] * 4
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8
    assert joined.choices[0].message.tool_calls[0].function.parsed_arguments == json.loads(OSLO)
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * 5


def test_replies_and_chunks_conform_to_the_specification(actor):
    actor.engine.line = f"<think>Hm.</think>Wait.{CALLS}"
    whole = conforming(ChatCompletion, chat(actor, tools=TOOLS).text)
    stream = chat(actor, tools=TOOLS, stream=True, stream_options={"include_usage": True})
    *chunks, last = (conforming(ChatCompletionChunk, event) for event in events(stream))
    assert last["usage"] == whole["usage"]
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 3}
    deltas = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", ())]
    assert [delta["index"] for delta in deltas] == [0] * len(OSLO) + [1] * 2
    assert [at for at, delta in enumerate(deltas) if "id" in delta] == [0, len(OSLO)]


def test_a_call_that_is_cut_short_says_so(actor):
    actor.engine.line = CALLS
    for cut, reason in (({"max_tokens": 42}, "length"), ({"stop": ': "Ô'}, "stop")):
        [choice] = chat(actor, tools=TOOLS, **cut).json()["choices"]
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city"'
        assert choice["finish_reason"] == reason


def test_with_tool_choice_none_the_tools_are_shown_and_never_called(actor):
    actor.engine.line = CALLS
    [choice] = chat(actor, tools=TOOLS, tool_choice="none").json()["choices"]
    assert ("tool_calls" in choice["message"], choice["finish_reason"]) == (False, "stop")
    assert "The weather in a city" in actor.engine.loaded.decode(actor.engine.job.prompt)


@pytest.mark.parametrize(
    ("extra", "reasoning", "content"),
    [
        ({"chat_template_kwargs": {"think_at_once": True}}, "a", "b"),
        ({"chat_template_kwargs": {"think_at_once": True}, "include_reasoning": False}, None, "b"),
        ({"reasoning_effort": "none"}, None, "ab"),
    ],
)
def test_the_prompt_decides_whether_a_reply_starts_as_thinking(actor, extra, reasoning, content):
    actor.engine.line = "a</think>b"
    message = chat(actor, **extra).json()["choices"][0]["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


def test_the_parsers_can_be_switched_off():
    with chat_models.acting_server(reasoning_parser="none", tool_call_parser="none") as actor:
        actor.engine.line = "<think>a</think>b"
        [choice] = chat(actor, skip_special_tokens=False).json()["choices"]
        assert choice["message"]["content"] == actor.engine.line
        assert "--tool-call-parser" in chat(actor, tools=TOOLS).json()["error"]["message"]


def test_every_form_of_message_gives_the_prompt_that_transformers_does(actor):
    def call(arguments, **id):
        return {**id, "type": "function", "function": {"name": "weather", "arguments": arguments}}

    def text(words):
        return [{"type": "text", "text": words}]

    sent_and_meant = [
        (
            {"role": "developer", "content": text("a") + text("b")},
            {"role": "system", "content": "a\nb"},
        ),
        ({"role": "user", "content": "c", "name": "ada"}, {}),
        (
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [call(OSLO, id="1")],
                "reasoning": "d",
            },
            {
                "content": "",
                "tool_calls": [call(json.loads(OSLO), id="1")],
                "reasoning_content": "d",
            },
        ),
        ({"role": "tool", "tool_call_id": "1", "content": text("e")}, {"content": "e"}),
        ({"role": "assistant", "function_call": call("")["function"]}, {"tool_calls": [call({})]}),
        ({"role": "function", "name": "weather", "content": None}, {"role": "tool", "content": ""}),
        ({"role": "assistant", "refusal": "f"}, {"content": "f"}),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "g"}]}, {"content": "g"}),
    ]
    messages = [sent for sent, _ in sent_and_meant]
    meant = [sent | changes for sent, changes in sent_and_meant]
    tools = [{"function": {"parameters": {}, "name": "in_this_order"}, "type": "function"}]
    for extra, arguments in (
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        (
            {"chat_template_kwargs": {"enable_thinking": False}, "documents": [{"text": "h"}]},
            {"enable_thinking": False, "documents": [{"text": "h"}], "add_generation_prompt": True},
        ),
    ):
        body = {"messages": messages, "tools": tools, **extra}
        wanted = actor.engine.loaded.apply_chat_template(meant, tools, **arguments)["input_ids"]
        assert chat(actor, **body, return_token_ids=True).json()["prompt_token_ids"] == wanted
        assert actor.http.post("/tokenize", json=body).json()["tokens"] == wanted


def test_a_call_with_half_a_character_is_taken_back_as_history(actor):
    actor.engine.line = (
        r'<tool_call>{"name": "weather", "arguments": {"city": "\ud83d"}}</tool_call>'
    )
    messages, create = [{"role": "user", "content": "hi"}], actor.client.chat.completions.create
    made = create(model="tiny", messages=messages, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": made.tool_calls[0].id, "content": "no"}
    create(model="tiny", messages=[*messages, made, result], tools=TOOLS)
    assert "ud83d" in actor.engine.loaded.decode(actor.engine.job.prompt)
