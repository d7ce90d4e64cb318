"""The parser of thinking and tool calls."""

import contextlib
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.text.markup import formats
from treadle.text.markup.formats import (
    BUILT_IN,
    GEMMA,
    GLM,
    GRANITE,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_NAMED,
    PLAIN,
    PYTHON,
    QWEN_XML,
    THINK,
)
from treadle.text.markup.parser import Markup, Parser
from treadle.text.markup.writer import write_calls

CHANNELS = formats.NAMED_THINKING["openai_gptoss"]
ALL_FORMATS = [*formats.CALL_FORMATS, BUILT_IN, PLAIN]
TYPED = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "items": {"$ref": "#/$defs/Items"},
    },
    "$defs": {"Items": {"type": "array"}},
}
TRICKY = r'{"a": "}\"]</tool_call>\\", "b": [{"c": "你😀"}], "d": 1.50}'
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{ "name":"g" ,"arguments":{} }'
BOTH = [("call", "f"), ("arguments", TRICKY), ("call", "g"), ("arguments", "{}")]
ONLY_G = BOTH[2:]


def parse(markup, *texts, cut=False):
    parser, merged = Parser(markup), []
    parts = [part for text in texts for part in parser.feed(text)]
    parts += parser.feed("", is_last=True, is_cut_short=cut)
    for part in parts:
        if merged and merged[-1][0] == part.kind != "call":
            merged[-1] = (part.kind, merged[-1][1] + part.text)
        else:
            merged.append((part.kind, part.text))
    return merged


def check_every_split(markup, text, wanted, cut=False):
    assert parse(markup, *text, cut=cut) == wanted
    for at in range(0, len(text) + 1, 1 + len(text) // 40):
        assert parse(markup, text[:at], text[at:], cut=cut) == wanted


def tools(format, **others):
    thinking = CHANNELS if format is HARMONY else THINK
    return Markup(thinking=thinking, calls=format, tools={"f": TYPED, "g": {}}, **others)


def f(**arguments):
    return [("call", "f"), ("arguments", json.dumps(arguments, ensure_ascii=False))]


def xml(*pairs):
    members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>"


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
        (HERMES, f"<tool_call>{G}}}\n</tool_call>", ONLY_G),
        (BUILT_IN, f"<tool_call>[\n{F},\n{G}\n]</tool_call>", BOTH),
        (GRANITE, f"<|tool_call|>[{F}, {G}]", BOTH),
        (GRANITE, f"<tool_call>[{G}]", ONLY_G),
        (
            QWEN_XML,
            xml(
                ("text", "5"),
                ("count", "5"),
                ("flag", "True"),
                ("maybe", "None"),
                ("items", "['a']"),
            ),
            f(text="5", count=5, flag=True, maybe=None, items=["a"]),
        ),
        (QWEN_XML, xml(("text", ' "a"\n\n'), ("maybe", "1")), f(text=' "a"\n\n', maybe="1")),
        (QWEN_XML, xml(("count", "many"), ("new", "{}")), f(count="many", new={})),
        (
            QWEN_XML,
            xml(("text", "a\n</parameter>, </function>")),
            f(text="a\n</parameter>, </function>"),
        ),
        (
            QWEN_XML,
            xml(("text", "a"), ("count", 1)).replace("</parameter>\n", ""),
            f(text="a", count=1),
        ),
        (QWEN_XML, "Now.<function=g>\n</function>\n</tool_call>", [("text", "Now."), *ONLY_G]),
        (QWEN_XML, f"<tool_call>\n{G}\n</tool_call>", ONLY_G),
        (
            GLM,
            "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value> 1\n</arg_value>\n</tool_call>"
            "<tool_call>g</tool_call>",
            f(text=" 1\n") + ONLY_G,
        ),
        (
            GEMMA,
            '<|tool_call>call:f{a:<|"|>x, "y"}\\n<|"|>,b:[{c:-1.5,d e:true}],f:None}<tool_call|>'
            "<|tool_response>",
            f(a='x, "y"}\\n', b=[{"c": -1.5, "d e": True}], f=None),
        ),
        (
            PYTHON,
            "<|tool_call_start|>"
            """[f(a='it's', b=(1, {'c': None},), d="\\ud83d\\ude00\\n\\d"), g()]"""
            "<|tool_call_end|>Done.",
            [*f(a="it's", b=[1, {"c": None}], d="😀\n\\d"), *ONLY_G, ("text", "Done.")],
        ),
        (PYTHON, '[f(a="""x"y""")]', f(a='x"y')),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>",
            [("reasoning", "Hm."), ("text", "Wait."), *ONLY_G],
        ),
        (HARMONY, " to=functions.g<|channel|>commentary json<|message|>{}", ONLY_G),
        (HARMONY, "<|channel|>analysis to=functions.g code<|message|>{}", ONLY_G),
        (HARMONY, "<|channel|>final<|message|>\nto be<|end|>", [("text", "\nto be")]),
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
        (GLM, "Write <tool_call> and a name."),
        (PYTHON, "[f](a link) or f(1)"),
        (PYTHON, "[h(1)]"),
        (QWEN_XML, "<tool_call><function=f> is the start."),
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


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_long_string_streams_in_every_format(format):
    text = write_calls([("f", {"text": "one two"})], format)
    parts = Parser(tools(format)).feed(text[: text.index(" two")])
    assert "".join(part.text for part in parts) == 'f{"text": "one'


@pytest.mark.parametrize("format", [HERMES, QWEN_XML, GEMMA])
def test_a_call_ends_a_thought_only_if_the_model_never_closes_it(format):
    call = write_calls([("g", {})], format)
    mention = f"Use {format.opening} now."
    check_every_split(tools(format), f"<think>{mention}{call}", [("reasoning", mention), *ONLY_G])
    drafted = [("reasoning", call), ("text", "No.")]
    check_every_split(tools(format), f"<think>{call}</think>No.", drafted)
    check_every_split(tools(format), f"<think>{call}", drafted[:1], cut=True)


@pytest.mark.parametrize(
    ("format", "quote"),
    [(HERMES, '"'), (MISTRAL_NAMED, '"'), (GRANITE, '"'), (GEMMA, '<|"|>'), (PYTHON, '",')],
)
def test_damage_ends_with_its_call(format, quote):
    damaged = write_calls([("f", {"text": "5X tall"})], format).replace("X", quote)
    text = damaged + write_calls([("f", {"text": "good"})], format)
    first, (_, broken), *second = parse(tools(format), text)
    assert (first, second) == (("call", "f"), f(text="good"))
    assert "tall" in broken
    assert "tool_call" not in broken.lower()
    assert parse(tools(format), *text) == parse(tools(format), text)


@pytest.mark.parametrize("format", [HERMES, QWEN_XML, LLAMA])
def test_a_reply_that_is_only_a_call_in_json_needs_no_marker(format):
    markup = tools(format, lone_tools={"f", "g"})
    for text in (f"```json\n{G}\n```\n", f"\n{G}", '{"arguments": {}, "name": "g"}'):
        check_every_split(markup, text, ONLY_G)
    check_every_split(markup, f"```\n[{G}, {G}]\n```", ONLY_G * 2)
    for text in (f"```json\n{G}\n``` is how.", G.replace('"g"', '"h"'), '{"name": "g"}', "```py"):
        check_every_split(markup, text, [("text", text)])
    assert Parser(markup).feed('{"name": "Ada", ')[0].text == '{"name": "Ada", '


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_call_that_is_cut_anywhere_leaves_no_text_and_is_not_mended(format):
    text = write_calls([("f", {"text": "ab", "count": 12})], format)
    for length in range(len(text)):
        parts = dict(parse(tools(format, must_call=True), text[:length], cut=True))
        assert "text" not in parts
        with contextlib.suppress(ValueError):
            assert json.loads(parts.get("arguments", "")) == {"text": "ab", "count": 12}
        if length > text.index("12") + 1:
            assert "text" not in dict(parse(tools(format), text[:length], cut=True))


def test_a_header_that_is_cut_is_not_text():
    text = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
    cuts = itertools.accumulate(formats.atoms(text))
    kept = {"".join(part for _, part in parse(tools(HARMONY), cut, cut=True)) for cut in cuts}
    assert kept == {"", "a", "ab"}


def test_granites_answer_loses_its_tags_only_after_a_thought():
    markup = Markup(thinking=formats.THINKING_FORMATS[1])
    answer = "<response>a</response> b</response>"
    wanted = [("reasoning", "Hm."), ("text", "a</response> b")]
    check_every_split(markup, f"<think>Hm.</think>{answer}", wanted)
    check_every_split(markup, answer, [("text", answer)])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(" \n\"'\\,:)]}{a1你😀", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)
TEXTS = st.text(" \n\"'\\,:)]}<>/a1你😀", max_size=8)


@settings(max_examples=150)
@given(st.sampled_from(ALL_FORMATS), TEXTS, st.lists(VALUES, max_size=2))
def test_whatever_is_written_is_read_back(format, text, items):
    written = write_calls([("f", {"text": text, "items": items}), ("g", {})], format)
    if format is HARMONY:  # whose reply ends with its one call
        written = written.replace("\n" + format.opening, "<|call|>" + format.opening)
    assert parse(tools(format), *written) == f(text=text, items=items) + ONLY_G
    custom = tools(format, custom_tools={"f"})
    [_, *given] = parse(custom, *write_calls([("f", {"input": "a" + text})], format))
    assert given == [("arguments", "a" + text)]


FRAGMENTS = [
    *('{"name": "f", "arguments": ', '{"name": "f"', '{"type": "function"', G, "f", "text", "```"),
    *" \n{}[]()<=:,;\"'\\你你你",
]


@settings(max_examples=600)
@given(st.sampled_from(ALL_FORMATS), st.booleans(), st.data())
def test_any_text_parses_alike_in_pieces_and_none_is_lost(format, cut, data):
    markup = tools(format, lone_tools={"f", "g"})
    literals = [*markup.thinking.literals, *format.literals]
    start = write_calls([("f", {"text": "X"})], format).partition("X")[0]
    fragments = data.draw(st.lists(st.sampled_from([*FRAGMENTS, *literals, start, start])))
    text = "".join(fragments)
    whole = parse(markup, text, cut=cut)
    assert whole == parse(markup, *text, cut=cut) == parse(markup, *fragments, cut=cut)
    kept = "".join(part for _, part in whole)
    # Harmony's header of a call may hold anything.
    assert kept.count("你") == text.count("你") or format.after_name.endswith((">", "]"))
    if {kind for kind, _ in whole} <= {"text"} and "<think>" not in text and format is not HARMONY:
        assert kept == text
