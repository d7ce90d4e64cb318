"""Whatever a reply's grammar allows, the parser must take apart into what was asked for."""

import json
import random
import re

import jsonschema
import pytest
from llguidance import LLMatcher

from tests.support import chat_models, models
from tests.support.chat_models import TOOLS, WEATHER
from treadle import InvalidRequestError, SamplingParams
from treadle.config import EngineConfig
from treadle.engine.grammar import grammar_tokenizer
from treadle.messages import Update
from treadle.text.chat import Chat
from treadle.text.frontend import Options
from treadle.text.markup.writer import write_calls
from treadle.text.structured.checking import GrammarChecker

HELLO = [{"role": "user", "content": "hello"}]
NAMES = {"weather", "weather_now"}
STRICT = [{"type": "function", "function": {**t["function"], "strict": True}} for t in TOOLS]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
RICH = {
    "type": "object",
    "properties": {
        "unit": {"type": ["string", "null"], "enum": ["C", "F"]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "day": {"type": "string", "format": "date"},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "either": {"type": ["integer", "string"], "maxLength": 2, "minimum": 0, "maximum": 9},
        "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2},
    },
    "required": ["unit", "places", "either"],
    "additionalProperties": False,
    "$defs": {"Place": WEATHER["parameters"]},
}
ODD = {"anyOf": [{**WEATHER["parameters"], "required": [key]} for key in ("city", "days")]}
SCHEMAS = {"weather": WEATHER["parameters"], "weather_now": {"const": {}}, "rich": RICH, "odd": ODD}
MORE = [
    {"type": "function", "function": {"name": n, "parameters": SCHEMAS[n]}} for n in ("rich", "odd")
]
PATCH = """start: "*** Begin" LF line+ "*** End" LF?
line: ("+" | "-") /(.+)/ LF -> changed  // with "quotes"
%import common.LF"""
CHECKER = GrammarChecker()  # shared, so that each grammar is tried only once


class Model:
    def __init__(self, format="hermes", markers="special"):
        self.loaded = chat_models.load(format, markers)
        self.frontend = chat_models.frontend(self.loaded)
        self.frontend._checker = CHECKER
        self.vocabulary = grammar_tokenizer(self.frontend.tokenizer.to_json(), models.VOCABULARY)
        self.markers = chat_models.markers_of(format)

    def replies(self, count=1, params=None, options=None, **chat):
        options = options or Options()
        params = SamplingParams(n=count, **params or {})
        return self.frontend.prepare_chat(Chat(messages=HELLO, **chat), params, options)

    def allows(self, reply, text):
        matcher = LLMatcher(self.vocabulary, reply.job.grammar, log_level=0)
        for token in [*self.loaded.encode(text), self.vocabulary.eos_token]:
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return True

    def ramble(self, reply, seed):
        """Any reply that the grammar allows, with a liking for markers."""
        matcher, draw = LLMatcher(self.vocabulary, reply.job.grammar), random.Random(seed)
        phrases = [self.loaded.encode(text) for text in self.phrases(reply)]
        tokens, wanted, end = [], [], self.vocabulary.eos_token
        phrases.append([end])
        while end not in tokens[-1:]:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            if not (wanted and mask[wanted[0]]):
                wanted = list(draw.choice(phrases))
            if not mask[wanted[0]]:
                wanted = [draw.choice([token for token, bit in enumerate(mask) if bit])]
            tokens.append(wanted.pop(0))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return reply.add(Update(0, [*tokens[:-1], models.END], finish_reason="stop"))

    def phrases(self, reply):
        markup = reply._parser.markup
        return sorted({*self.markers, *markup.markers, *'"}]),'})


def checked_calls(piece):
    for call in piece.calls():
        jsonschema.Draft202012Validator(SCHEMAS[call.name]).validate(json.loads(call.arguments))
    return piece.calls()


@pytest.mark.parametrize(
    ("format", "markers"),
    [
        *((f, "special") for f in chat_models.FORMATS),
        *((f, m) for f in ("hermes", "xml", "gemma", "harmony") for m in ("added", "spelled")),
    ],
)
def test_forced_and_strict_calls_are_always_valid(format, markers):
    model = Model(format, markers)
    forced = model.replies(12, tools=TOOLS + MORE, callable_tools=set(SCHEMAS), must_call=True)
    pieces = [model.ramble(reply, seed) for seed, reply in enumerate(forced)]
    counts = [len(checked_calls(piece)) for piece in pieces]
    assert min(counts) >= 1
    assert (max(counts) > 1) == (format != "harmony")
    assert not any(piece.joined("text") for piece in pieces)
    assert any(piece.joined("reasoning") for piece in pieces)
    free = model.replies(30, tools=STRICT, callable_tools=NAMES, one_call=True)
    counts = [len(checked_calls(model.ramble(reply, seed))) for seed, reply in enumerate(free)]
    assert set(counts) == {0, 1}


@pytest.mark.parametrize("format", ["xml", "glm", "gemma", "python", "granite", "harmony"])
def test_a_forced_call_may_be_written_as_the_model_is_used_to(format):
    model = Model(format)
    [reply] = model.replies(tools=TOOLS + MORE, callable_tools=set(SCHEMAS), must_call=True)
    calls = reply._parser.markup.calls
    given = {"unit": "C", "code": "ab", "flag": True, "maybe": 'a"', "either": 3, "places": []}
    assert model.allows(reply, write_calls([("rich", given)], calls))
    assert model.allows(reply, write_calls([("weather", {"city": "Ô\n", "days": 2})], calls))
    for wrong in ({"city": "Llanfairpwll"}, {"days": 1}, {"city": "a", "days": 3}):
        assert not model.allows(reply, write_calls([("weather", wrong)], calls))


@pytest.mark.parametrize("format", ["xml", "gemma"])
def test_a_bare_string_with_a_large_bound_can_end(format):
    long = {"properties": {"a": {"type": "string", "minLength": 2, "maxLength": 40_000}}}
    model, tools = Model(format, "spelled"), [{"function": {"name": "f", "parameters": long}}]
    [reply] = model.replies(tools=tools, callable_tools={"f"}, must_call=True)
    assert model.allows(reply, write_calls([("f", {"a": "a < b"})], reply._parser.markup.calls))


@pytest.mark.parametrize("format", ["hermes", "xml", "gemma", "python"])
def test_a_custom_tools_input_fits_its_grammar_and_comes_as_plain_text(format):
    def tool(name, syntax, definition):
        grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
        return {"type": "custom", "custom": {"name": name, "format": grammar}}

    model, pattern = Model(format), r'[^a-z]{2}\s"\\'
    tools = [tool("patch", "lark", PATCH), tool("code", "regex", pattern)]
    tools.append(tool("nest", "lark", 'start: "(" start ")" | "\\"" "a".."c"'))
    [reply] = model.replies(tools=tools, callable_tools={"patch", "code", "nest"})
    assert "*** Begin" in model.loaded.decode(reply.job.prompt)
    calls, patch = reply._parser.markup.calls, '*** Begin\n+a = "\\d"\t你\n*** End\n'
    text = write_calls([("patch", {"input": patch})], calls)
    assert model.allows(reply, "Now." + text)
    assert not model.allows(reply, text.replace("+a", "a"))
    nested = [write_calls([("nest", {"input": each})], calls) for each in ('(("b))', '(("b)')]
    assert [model.allows(reply, each) for each in nested] == [True, False]
    piece = reply.add(Update(0, model.loaded.encode(text), finish_reason="stop"))
    assert piece.joined("arguments") == patch
    forced = model.replies(10, tools=tools, callable_tools={"code"}, must_call=True, one_call=True)
    for seed, reply in enumerate(forced):
        assert re.fullmatch(pattern, model.ramble(reply, seed).joined("arguments"))


def test_a_recursive_grammar_in_which_no_line_could_end_is_refused():
    def allows(definition, text):
        format = {"type": "grammar", "grammar": {"syntax": "lark", "definition": definition}}
        tool = {"type": "custom", "custom": {"name": "f", "format": format}}
        [reply] = model.replies(tools=[tool], callable_tools={"f"})
        return model.allows(
            reply, write_calls([("f", {"input": text})], reply._parser.markup.calls)
        )

    model, lines = Model(), "start: line start?\nline: "
    for line in (r'/.+/ "\n"', "TEXT LF\nTEXT: /[^\\n]+/ // any\n%import common.LF"):
        with pytest.raises(InvalidRequestError, match="must hold the newline"):
            allows(lines + line, "")
    for line in (r"/.+\n/", "LINE\n" + r'LINE: /.+/ "\n"'):
        assert allows(lines + line, 'a"\n"b\n')
    assert allows('start: "(" start | "=" /.+/', '((=a"')


@pytest.mark.parametrize("format", ["xml", "glm", "gemma", "python"])
def test_a_call_that_is_held_only_to_its_name_may_have_any_keys(format):
    model, given = Model(format), {"-i": True, "größe": None, "file.path": "a", "New York": 2}
    [reply] = model.replies(tools=TOOLS, callable_tools=NAMES, one_call=True)
    text = write_calls([("weather", given)], reply._parser.markup.calls)
    assert model.allows(reply, text)
    [call] = reply.add(Update(0, model.loaded.encode(text), finish_reason="stop")).calls()
    assert json.loads(call.arguments) == given


def test_harmonys_answer_comes_after_its_header():
    model = Model("harmony")
    [reply] = model.replies(params={"json_schema": {"type": "array"}})
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert model.allows(reply, f"{thought}<|channel|>final<|message|>[]")
    assert model.allows(reply, "<|channel|>final<|message|>[]")
    assert not model.allows(reply, f"{thought}[]")


def test_only_a_strict_tools_schema_is_never_relaxed():
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    function = {"name": "f", "parameters": unique}
    forced = {"callable_tools": {"f"}, "must_call": True}
    assert Model().replies(tools=[{"function": function}], **forced)[0].job.grammar
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        Model().replies(tools=[{"function": {**function, "strict": True}}], **forced)


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
def test_a_model_may_think_before_its_answer(markers):
    model, params = Model(markers=markers), {"regex": r"\n?[ab]{2}"}
    [free] = model.replies(params=params)
    assert model.allows(free, "ab")
    assert model.allows(free, "<think>\nSo: {x}\n</think>\n\nab")
    assert model.allows(free, "<think></think>\n\nab")
    assert not model.allows(free, "<think>ab")
    assert not model.allows(free, "<think></think>\n\nabc")
    begun = model.replies(20, params, template_kwargs={"think_at_once": True})
    texts = {model.ramble(reply, seed).joined("text") for seed, reply in enumerate(begun)}
    assert {text.removeprefix("\n") for text in texts} == {"aa", "ab", "ba", "bb"}
    [off] = model.replies(params=params, template_kwargs={"enable_thinking": False})
    assert not model.allows(off, "<think></think>\n\nab")


def test_tools_and_a_schema_leave_the_model_the_choice():
    model = Model()
    schema = {"json_schema": {"type": "array"}}
    [reply] = model.replies(params=schema, tools=TOOLS, callable_tools={"weather"})
    assert model.allows(reply, "[1, 2]")
    assert model.allows(reply, f"<tool_call>\n{CALL}\n</tool_call>")
    assert not model.allows(reply, f"<tool_call>\n{CALL}\n</tool_call>".replace("er", "er_now"))
    assert not model.allows(reply, "text")
    assert not model.allows(reply, "[1,  2]")
    assert not model.allows(reply, "[1, 2] ")
    assert model.replies(tools=TOOLS, callable_tools=NAMES)[0].job.grammar is None


def chain(length):
    links = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("json_schema", {"uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"not": {}, "x-guidance": {"lenient": True}}, "x-guidance"),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"minimum": 1}]}, "oneOf"),
        ("json_schema", {"$ref": "#"}, "no text can match"),
        ("json_schema", {"minimum": float("nan")}, "not JSON compliant"),
        ("json_schema", json.loads('{"items":' * 101 + "{}" + "}" * 101), "nested more than 100"),
        ("json_schema", chain(3000), "too deep"),
        ("regex", "(?=a)", "look-around"),
        ("regex", "\ud800", "surrogate"),
        ("choice", "yes", "list"),
        ("grammar", "root ::= missing", "missing"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_enforced_is_refused(field, value, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        Model().replies(params={field: value}, options=Options(strict_schema=True))
    assert caught.value.field == field
    assert "\n" not in str(caught.value)


def test_choices_and_regexes_may_hold_any_character():
    model, texts = Model(), ['a"\\/\n\x00\x7f😀', "a", ""]
    [choice] = model.replies(params={"choice": texts})
    assert [model.allows(choice, text) for text in (*texts, "b")] == [True, True, True, False]
    [regex] = model.replies(params={"regex": "^a/\n\\d$"})
    assert [model.allows(regex, text) for text in ("a/\n1", "a/\n१")] == [True, False]


def test_the_engines_seed_makes_unseeded_requests_a_repeatable_sequence():
    def seeds(seed):
        frontend = chat_models.frontend(chat_models.load(), EngineConfig(model="m", seed=seed))
        return [frontend.prepare("a", SamplingParams())[0].job.seed for _ in range(3)]

    assert seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1), *seeds(None), *seeds(None)}) == 12
