"""The probe of a chat template, and conversations that the template alone would not show."""

import json
import re

import pytest

from tests.support import chat_models, models
from tests.support.chat_models import TOOLS
from treadle import InvalidRequestError, SamplingParams
from treadle.config import EngineConfig
from treadle.messages import Update
from treadle.text.chat import Chat
from treadle.text.frontend import Options
from treadle.text.markup import formats
from treadle.text.markup.writer import write_calls

NAMES = {"weather", "weather_now"}
HELLO = [{"role": "user", "content": "hello"}]
LIST_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
EACH_CALL = "{% for c in m.tool_calls %}" + CALL + "{% endfor %}"


def turns(each, before=""):
    return (
        before + "{% for m in messages %}" + each + "{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


TURN = "[{{ m.role }}]{{ m.content }}"
# Each has the faults of a real one.
AWKWARD = {
    "no tool role": turns("{% if m.role != 'tool' %}" + TURN + "{% endif %}"),
    "only alternating turns": turns(
        refuse("m.role != ['user', 'assistant'][loop.index0 % 2]") + TURN
    ),
    "only the last system message": turns(
        "{% if m.role != 'system' %}" + TURN + "{% endif %}",
        "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}",
    ),
    "system only first": turns(
        refuse("m.role == 'system' and not loop.first") + TURN + EACH_CALL, LIST_TOOLS
    ),
    "tools but no calls": turns(TURN, LIST_TOOLS + "Call them after <|tool_call|>."),
    "one call and no text with it": turns(
        refuse("m.tool_calls | length > 1")
        + "[{{ m.role }}]{{ m.content if not m.tool_calls }}"
        + EACH_CALL,
        LIST_TOOLS,
    ),
    "only the first call, and results only after one": turns(
        refuse("m.role == 'tool' and not loop.previtem.tool_calls")
        + "[{{ m.role }}]{{ m.content if not m.tool_calls }}"
        "{% for c in (m.tool_calls or [])[:1] %}" + CALL + "{% endfor %}",
        LIST_TOOLS,
    ),
    "short ids, and no user after a result": turns(
        refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + refuse("m.role == 'user' and not loop.first and loop.previtem.role != 'assistant'")
        + refuse("m.role == 'assistant' and not (m.content or m.tool_calls)")
        + "{% if m.role != 'system' %}" + TURN + EACH_CALL + "{% endif %}",
        LIST_TOOLS,
    ),
    "arguments as text": turns(
        TURN + "{% for c in m.tool_calls %}"
        "{{ '<call>' + c.function.name + '<with>' + c.function.arguments }}</call>{% endfor %}",
        LIST_TOOLS,
    ),
    "a description and simple types": turns(
        TURN + EACH_CALL,
        "{% for t in tools %}{{ t.function.name + t.function.description }}"
        "{% for k, v in t.function.parameters.properties.items() %}{{ k + v.type + v.description }}"
        "{% endfor %}{% endfor %}",
    ),
}  # fmt: skip


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


HISTORY = [
    said("system", "K01"),
    said("developer", "K02"),
    said("user", "K03"),
    said(
        "assistant", "K04", tool_calls=[call("a" * 29, {"city": "K05"}), call("b", '{"c": "K06"}')]
    ),
    said("tool", "K08", tool_call_id="b"),
    said("tool", "K07", tool_call_id="a" * 29),
    said("system", "K09"),
    said("assistant", None, tool_calls=[call(None, '{"cut": "K10')]),
    said("tool", "K11"),
    said("user", "K12"),
    said("assistant", ""),
    said("developer", "K13"),
    said("user", "K14"),
    said("user", "K15"),
]


def frontend_of(template, tokens=(), **settings):
    loaded = models.byte_tokenizer()
    loaded.chat_template = template
    loaded.add_tokens(list(tokens), special_tokens=True)
    return chat_models.frontend(loaded, EngineConfig(model="m", **settings))


def prompt_of(frontend, messages=HELLO, **chat):
    return frontend.encode_chat(Chat(messages=messages, **chat), Options())[0]


def reply_to(frontend, text, params=None, **chat):
    [reply] = frontend.prepare_chat(Chat(messages=HELLO, **chat), SamplingParams(**params or {}))
    tokens = [*frontend.tokenizer.encode(text), models.END]
    return reply.add(Update(0, tokens, finish_reason="stop"))


@pytest.mark.parametrize("name", AWKWARD)
def test_the_whole_history_reaches_the_model_and_each_prompt_extends_the_last(name):
    frontend = frontend_of(AWKWARD[name])
    listed = {"properties": {"K00": {"type": ["string", "null"]}}}
    tools = [*TOOLS, {"function": {"name": "listed", "parameters": listed}}]
    for calling in ({"tools": tools, "callable_tools": NAMES}, {}):
        earlier = ""
        for count in (3, 7, 10, 14):
            prompt = prompt_of(frontend, HISTORY[:count], **calling)
            wanted = sorted(re.findall(r"K\d\d", str([HISTORY[:count], calling])))
            shown = re.findall(r"K\d\d", prompt)
            assert sorted(shown) == wanted
            assert ("weather_now" in prompt) == bool(calling)
            assert prompt.startswith(earlier)
            earlier = prompt
        results_and_later = [mark for mark in shown if mark > "K06"]
        assert results_and_later == sorted(results_and_later)


def test_a_conversation_that_the_probe_did_not_foresee_is_written_as_plain_turns():
    template = turns(refuse("m.role == 'tool' and loop.index > 6") + TURN + EACH_CALL, LIST_TOOLS)
    prompt = prompt_of(frontend_of(template), HISTORY, tools=TOOLS, callable_tools=NAMES)
    assert len(set(re.findall(r"K\d\d", prompt))) == 15
    assert "[user]<tool_response>\nK11\n</tool_response>" in prompt
    with pytest.raises(InvalidRequestError, match="refused"):
        prompt_of(frontend_of(turns(refuse("'hello' in m.content") + TURN)))


def test_a_blank_beside_a_call_does_not_turn_the_history_into_plain_turns():
    template = turns(refuse("m.tool_calls and m.content") + TURN + EACH_CALL, LIST_TOOLS)
    template = turns(refuse("m.role == 'tool' and not loop.previtem.tool_calls")) + template
    messages = [*HELLO, said("assistant", "\n\n", tool_calls=[call("a", {})]), said("tool", "K")]
    assert "[tool]K" in prompt_of(frontend_of(template), messages, tools=TOOLS)


def test_results_without_ids_are_paired_by_name():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b", "a")]
    results = [said("tool", text, name=name) for text, name in ("2b", "1a", "3a")]
    messages = [*HELLO, said("assistant", "", tool_calls=calls), *results]
    prompt = prompt_of(frontend_of(turns(TURN + EACH_CALL)), messages)
    assert "[tool]1[tool]2[tool]3" in prompt


@pytest.mark.parametrize("ids", [(None, None), ("a", "a"), ("a", "b")])
def test_a_template_that_looks_a_result_up_by_its_id_finds_the_right_tool(ids):
    look_up = (
        "{% if m.role == 'tool' %}{% for c in (messages | selectattr('tool_calls') | list"
        " or [{}])[0].tool_calls or [] if c.get('id') == m.get('tool_call_id') %}"
        " of {{ c.function.name }}{% endfor %}{% endif %}"
    )
    calls = [{"id": id, "function": {"name": name}} for id, name in zip(ids, "xy", strict=True)]
    messages = [*HELLO, said("assistant", "", tool_calls=calls), *(said("tool", n) for n in "12")]
    prompt = prompt_of(frontend_of(turns(TURN + EACH_CALL + look_up)), messages)
    assert prompt.endswith("[tool]1 of x[tool]2 of y[assistant]")


def test_calls_in_messages_of_their_own_keep_their_results():
    asking = [said("assistant", "", tool_calls=[call(id, {"city": id})]) for id in ("K1", "K3")]
    results = [said("tool", "K2", tool_call_id="K1"), said("tool", "K4", tool_call_id="K3")]
    frontend = frontend_of(AWKWARD["one call and no text with it"])
    shown = re.findall(r"K\d", prompt_of(frontend, [*HELLO, *asking, *results], tools=TOOLS))
    assert shown == ["K1", "K2", "K3", "K4"]


def test_a_template_that_follows_no_reference_is_told_what_it_stands_for():
    properties = {
        "K1": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
        "K2": {"type": "integer", "minimum": 1},
    }
    parameters = {"properties": properties, "$defs": {"Unit": {"enum": ["K3"]}}}
    tools = [{"function": {"name": "f", "description": "", "parameters": parameters}}]
    listing = (
        "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
        "{% for k, v in t.function.parameters.properties.items() %}"
        "({{ k }} {{ v.type }} {{ v.description }}){% endfor %}{% endfor %}"
    )
    prompt = prompt_of(frontend_of(turns(TURN + EACH_CALL, listing)), tools=tools)
    assert re.search(r"Unit.*K3.*\(K1 string .*Unit.*null.*\(K2 integer \)", prompt)
    whole = prompt_of(frontend_of(turns(TURN + EACH_CALL, LIST_TOOLS)), tools=tools)
    assert json.dumps(tools) in whole


def test_an_answer_that_speaks_of_the_closing_marker_is_not_cut_there():
    shown = "m.content if m.reasoning_content is string else m.content.split('</think>')[-1]"
    frontend = frontend_of(turns("[{{ m.role }}]{{ " + shown + " }}"))

    def answer(text, **chat):
        prompt = prompt_of(frontend, [*HELLO, said("assistant", text), *HELLO], **chat)
        return re.search(r"\[assistant](.*)\[user]", prompt)[1]

    assert answer("End with </think>.") == "End with </think>."
    assert answer("<think>a</think>b") == answer("a</think>b", reasoning_parser="none") == "b"


def test_a_template_that_cuts_such_an_answer_all_the_same_is_warned_of(caplog):
    frontend = frontend_of(turns("[{{ m.role }}]{{ m.content.split('</think>')[-1] }}"))
    for text, is_cut in (("<think>a</think>b", False), ("End with </think>.", True)):
        prompt_of(frontend, [*HELLO, said("assistant", text), *HELLO])
        assert ("leaves out part of an earlier answer" in caplog.text) == is_cut


def test_short_ids_still_pair_each_result_with_its_call():
    ids = "{% for c in m.tool_calls %}#{{ c.id }}" + CALL + "{% endfor %}#{{ m.tool_call_id }}"
    template = turns(refuse("m.role == 'tool' and m.tool_call_id | length != 9") + TURN + ids)
    prompt = prompt_of(frontend_of(template), HISTORY[:6])
    first, second, *of_results = re.findall(r"#(\w+)", prompt)
    assert of_results == [first, second] != [first, first]


@pytest.mark.parametrize(
    ("name", "format"),
    {
        "hermes": formats.HERMES,
        "llama": formats.LLAMA,
        "mistral": formats.MISTRAL,
        "mistral_named": formats.MISTRAL_NAMED,
        "xml": formats.QWEN_XML,
        "glm": formats.GLM,
        "gemma": formats.GEMMA,
        "python": formats.PYTHON,
        "granite": formats.GRANITE,
        "harmony": formats.HARMONY,
        "unknown": formats.BUILT_IN,
    }.items(),
)
def test_each_known_format_is_found_even_in_special_tokens(name, format):
    frontend = chat_models.frontend(chat_models.load(name))
    opening, closing = frontend._template.thinking.literals[:2]
    text = f"{opening}Hm.{closing}" + write_calls([("weather", {"city": "1", "days": 1})], format)
    piece = reply_to(frontend, text, tools=TOOLS, callable_tools=NAMES)
    [made] = piece.calls()
    assert (made.name, made.arguments) == ("weather", '{"city": "1", "days": 1}')
    assert (piece.joined("reasoning"), piece.joined("text")) == ("Hm.", "")
    assert frontend._template._call_format("auto") == format


ARGUMENTS = "{{ c.function.arguments | tojson }}"
MEMBERS = "{% for k, v in c.function.arguments | items %}"


@pytest.mark.parametrize(
    "calls",
    [
        # The words that once made this one pass for Llama's.
        "{# ipython parameters #}{% for c in m.tool_calls %}"
        "<function={{ c.function.name }}>" + ARGUMENTS + "</function>{% endfor %}",
        "<CALLS>{{ m.tool_calls | map(attribute='function') | list | tojson }}</CALLS>",
        "<|act|>[{% for c in m.tool_calls %}{{ ', ' if not loop.first }}"
        '{"{{ c.function.name }}": ' + ARGUMENTS + "}{% endfor %}]<|/act|>",
        "<|all|>{% for c in m.tool_calls %}<|one|>function<|sep|>{{ c.function.name }}\n```json\n"
        + ARGUMENTS + "\n```<|/one|>{% endfor %}<|/all|>",
        '<x:call>\n{% for c in m.tool_calls %}<invoke name="{{ c.function.name }}">\n' + MEMBERS
        + '<arg name="{{ k }}">{{ v if v is string else v | tojson }}</arg>\n{% endfor %}'
        "</invoke>\n{% endfor %}</x:call>",
        "{% for c in m.tool_calls %}<begin>call:{{ c.function.name }}{{ '{' }}" + MEMBERS
        + """{{ ',' if not loop.first }}{{ k }}:{{ v | tojson | replace('"', '<escape>') }}"""
        "{% endfor %}}<finish>{% endfor %}",
    ],
    ids=range(6),
)  # fmt: skip
def test_a_new_format_is_learned_from_the_template(calls):
    template = turns(TURN + "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>", LIST_TOOLS)
    frontend = frontend_of(template, formats.MARKER.findall(calls.replace("function=", " ")))
    given = [{"city": "12", "days": 2}, {"city": "Ô"}]
    message = said("assistant", "", tool_calls=[call("a", arguments) for arguments in given])
    whole = prompt_of(frontend, [*HELLO, message], add_generation_prompt=False)
    text = whole.partition("[assistant]")[2].removesuffix("<|im_end|>")
    piece = reply_to(frontend, text, tools=TOOLS, callable_tools=NAMES)
    assert [json.loads(made.arguments) for made in piece.calls()] == given
    assert not piece.joined("text")
    format = frontend._template._call_format("auto")
    assert write_calls([("weather", arguments) for arguments in given], format) == text


def test_a_template_that_writes_no_calls_may_hint_at_its_format():
    listing = turns(TURN, LIST_TOOLS)
    for format in (formats.HERMES, formats.QWEN_XML, formats.GLM, formats.GRANITE):
        example = write_calls([("<function-name>", {"key": "value"})], format)
        assert frontend_of(f"{example} {listing}")._template._call_format("auto") == format
    by_token = frontend_of(listing, ["<|tool_call_start|>"])
    assert by_token._template._call_format("auto") == formats.PYTHON


def test_a_template_without_tools_gets_the_built_in_prompt():
    frontend = frontend_of(models.TEMPLATE)
    messages = [said("system", "Be brief."), *HELLO]
    prompt = prompt_of(frontend, messages, tools=TOOLS, callable_tools=NAMES)
    assert re.match(
        r"<\|im_start\|>system\nBe brief.\n\nYou have access.*in a city", prompt, re.DOTALL
    )
    assert prompt_of(frontend, messages, tools=TOOLS) == prompt_of(frontend, messages)
    named = prompt_of(frontend, tools=TOOLS, callable_tools=NAMES, tool_call_parser="mistral")
    assert '[TOOL_CALLS][{"name": "function_name"' in named


@pytest.mark.parametrize(
    ("part", "reply"),
    [
        (
            "{% if m.thinking %}<mull>{{ m.thinking }}</mull><say>{% endif %}",
            "<mull>a</mull><say>b",
        ),
        ("{{ m.content.split('</seed:think>')[0][:0] }}", "<seed:think>a</seed:think>b"),
        (
            "{% if m.thinking %}<mull>{{ m.thinking }}<stop>[assistant]{% endif %}<say>",
            "<mull>a<stop>[assistant]<say>b",
        ),
        (
            "{# [BEGIN FINAL RESPONSE] #}",
            "Here are my reasoning steps:a[BEGIN FINAL RESPONSE]\nb[END FINAL RESPONSE]",
        ),
        ("{# ◁/think▷ #}", "◁think▷a◁/think▷b"),
    ],
)
def test_other_markers_of_thinking_are_learned(part, reply):
    frontend = frontend_of(
        turns("[{{ m.role }}]" + part + "{{ m.content }}<stop>"), ["<mull>", "</mull>"]
    )
    piece = reply_to(frontend, reply)
    assert (piece.joined("reasoning"), piece.joined("text")) == ("a", "b")
    assert frontend.can_think
    assert not frontend_of(models.TEMPLATE).can_think


def test_reasoning_effort_becomes_the_nearest_that_the_template_takes():
    def efforts(before, wanted, **chat):
        frontend = frontend_of(turns(TURN, before))
        prompts = (prompt_of(frontend, reasoning_effort=each, **chat) for each in wanted.split())
        return [prompt.partition("[")[0] for prompt in prompts]

    printed, every = "{{ reasoning_effort }}", "none minimal medium xhigh ultra"
    assert efforts(printed, every) == ["low", "low", "medium", "high", ""]
    picky = refuse("reasoning_effort and reasoning_effort not in ['none', 'high']")
    assert efforts(picky + printed, "none minimal max") == ["none", "high", "high"]
    assert efforts("{{ enable_thinking }}", every) == ["False", *["True"] * 4]
    assert efforts("{{ thinking }}" + printed, "high", thinking=False) == ["Falselow"]
    assert efforts("", every) == [""] * 5


def test_a_request_overrides_the_default_template_variables():
    defaults = {"enable_thinking": False, "tone": "dry"}
    template = turns(TURN, "{{ enable_thinking }} {{ tone }}")
    frontend = frontend_of(template, default_chat_template_kwargs=defaults)
    assert prompt_of(frontend).startswith("False dry")
    assert prompt_of(frontend, thinking=True, template_kwargs={"tone": 1}).startswith("True 1")


def test_stop_strings_apply_to_the_answer():
    frontend = chat_models.frontend(chat_models.load())
    piece = reply_to(frontend, "<think>a\n\nb</think>\n\nc\nd\n\ne", {"stop": ["", "\n\n"]})
    assert (piece.joined("reasoning"), piece.joined("text")) == ("a\n\nb", "c\nd")
    assert (piece.finish_reason, piece.stop_reason) == ("stop", "\n\n")
    text = write_calls([("weather_now", {})] * 2, formats.HERMES)
    spelled = chat_models.frontend(chat_models.load(markers="spelled"))
    for stop, count in (("\n", 2), ("</tool_call>", 1)):
        piece = reply_to(spelled, text, {"stop": stop}, tools=TOOLS, callable_tools=NAMES)
        assert (len(piece.calls()), piece.joined("text")) == (count, "")


@pytest.mark.parametrize("markers", ["special", "spelled"])
def test_the_content_tokens_spell_the_content(markers):
    frontend = chat_models.frontend(chat_models.load(markers=markers))
    made = write_calls([("weather_now", {})], formats.HERMES)
    text = f"<think>好</think>\n\n你 <t{made} a. b"
    piece = reply_to(frontend, text, {"stop": ". b"}, tools=TOOLS, callable_tools=NAMES)
    spelled = frontend.tokenizer.decode([token.id for token in piece.content_tokens])
    assert spelled == piece.joined("text") == "你 <t a"
