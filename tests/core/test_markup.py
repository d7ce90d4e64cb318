"""The parser of thinking and tool calls."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import chat_models
from treadle.text.markup import formats
from treadle.text.markup.formats import HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, PLAIN
from treadle.text.markup.parser import Markup, Parser
from treadle.text.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS

THINK = formats.Thinking("<think>", "</think>")
TRICKY = r'{"a": "}\"]</tool_call>\\", "b": [{"c": "你😀"}], "d": 1.50}'
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{ "name":"g" ,"arguments":{} }'
BOTH = [("call", "f"), ("arguments", TRICKY), ("call", "g"), ("arguments", "{}")]
ONLY_G = BOTH[2:]


def parse(markup, *texts):
    parser, merged = Parser(markup), []
    parts = [part for text in texts for part in parser.feed(text)] + parser.feed("", is_last=True)
    for part in parts:
        if merged and merged[-1][0] == part.kind != "call":
            merged[-1] = (part.kind, merged[-1][1] + part.text)
        else:
            merged.append((part.kind, part.text))
    return merged


def check_every_split(markup, text, wanted):
    assert parse(markup, *text) == wanted
    for at in range(len(text) + 1):
        assert parse(markup, text[:at], text[at:]) == wanted


def tools(format):
    return Markup(thinking=THINK, calls=format, tool_names={"f", "g"})


@pytest.mark.parametrize(
    ("format", "text", "wanted"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", BOTH),
        (
            HERMES,
            f"a < b\n<tool_call>{G}</tool_call> c",
            [("text", "a < b\n"), *ONLY_G, ("text", " c")],
        ),
        (HERMES, f"<think>{G}</think>\n\n<tool_call>{G}", [("reasoning", G), *ONLY_G]),
        (HERMES, '<tool_call>{"arguments": {}, "name": "g"}</tool_call>', ONLY_G),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', ONLY_G),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', ONLY_G),
        (
            HERMES,
            '<tool_call>{"name": "new", "arguments": {"a',
            [("call", "new"), ("arguments", '{"a')],
        ),
        (
            HERMES,
            f'<tool_call>{{"name": "f", "arguments": {{[</tool_call><tool_call>{G}',
            [("call", "f"), ("arguments", "{["), *ONLY_G],
        ),
        (LLAMA, f"{F}; {G}".replace("arguments", "parameters"), BOTH),
        (LLAMA, f"Wait.<|python_tag|>{G}", [("text", "Wait."), *ONLY_G]),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', ONLY_G),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", BOTH),
        (MISTRAL, '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "abc123XYZ"}]', ONLY_G),
        (MISTRAL_NAMED, f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}", BOTH),
        (MISTRAL_NAMED, "[1] [TOOL_CALLS]g{}", [("text", "[1] "), *ONLY_G]),
        (PLAIN, f"{F}; {G}", BOTH),
    ],
)
def test_calls_are_found_wherever_the_text_is_split(format, text, wanted):
    check_every_split(tools(format), text, wanted)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, " \n"),
        (HERMES, "a <tool_cal"),
        (HERMES, G),
        (HERMES, "Write <tool_call> and </tool_call>, or <think>."),
        (HERMES, '<tool_call>{"name": "g", "argu'),
        (HERMES, '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "g", "city": "Oslo"}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {"a": "\\ud800"}, "name": "g"}</tool_call>'),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '[{"type": "g"}, 2]'),
        (LLAMA, f"For example {G}"),
        (LLAMA, "<|python_tag|>print(1)"),
        (MISTRAL, "[TOOL_CALLS] [nothing] [TOOL"),
    ],
)
def test_what_is_not_a_call_stays_text(format, text):
    check_every_split(tools(format), text, [("text", text)])


@pytest.mark.parametrize(
    ("begun", "text", "wanted"),
    [
        (
            False,
            "\n<think>a </ b</think>\n\n\nc</think>",
            [("reasoning", "a </ b"), ("text", "\nc</think>")],
        ),
        (True, "a\n</think>b", [("reasoning", "a\n"), ("text", "b")]),
        (True, "a</thin", [("reasoning", "a</thin")]),
        (False, " <thing>", [("text", " <thing>")]),
    ],
)
def test_thinking_is_set_apart(begun, text, wanted):
    check_every_split(Markup(thinking=THINK, starts_thinking=begun), text, wanted)


def test_text_and_arguments_are_not_held_back():
    parser = Parser(tools(HERMES))
    texts = ["Hi <", 'b <tool_call>{"name": "f", "arguments": {"a', "bc"]
    given_parts = [[part.text for part in parser.feed(text)] for text in texts]
    assert list(map("".join, given_parts)) == ["Hi ", '<b f{"a', "bc"]


FRAGMENTS = [
    *chat_models.MARKERS,
    *('{"name": "f", "arguments": ', '{"name": "f"', '{"type"', G, "f"),
    *' \n{}[]<,;"\\你你你',
]


@settings(max_examples=400)
@given(st.sampled_from([HERMES, LLAMA, MISTRAL, PLAIN]), st.lists(st.sampled_from(FRAGMENTS)))
def test_any_text_parses_alike_in_pieces_and_none_is_lost(format, fragments):
    text = "".join(fragments)
    whole = parse(tools(format), text)
    assert whole == parse(tools(format), *text) == parse(tools(format), *fragments)
    kept = "".join(part for _, part in whole)
    assert kept.count("你") == text.count("你")
    if {kind for kind, _ in whole} <= {"text"} and "<think>" not in text:
        assert kept == text


def test_formats_are_detected_from_the_template():
    found = [formats.find_call_format("auto", chat_models.template(f)) for f in chat_models.FORMATS]
    assert found == [HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, None]
    assert formats.find_call_format("auto", "<tool_call><function={{ name }}>") is None
    assert formats.find_thinking("auto", chat_models.template("hermes")) == THINK
    assert formats.find_thinking("auto", "{{ messages }}") is None
    assert re.fullmatch("[A-Za-z0-9]{9}", MISTRAL.new_id())


def test_every_name_of_the_flags_has_a_format():
    calls = (formats.find_call_format(name, "") for name in TOOL_CALL_PARSERS[2:])
    assert all(
        itertools.chain(calls, (formats.find_thinking(n, "") for n in REASONING_PARSERS[2:]))
    )
