"""Whatever a reply's grammar allows, the parser must take apart into what was asked for."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support import chat_models, models
from tests.support.chat_models import TOOLS, WEATHER
from treadle import InvalidRequestError, SamplingParams
from treadle.config import EngineConfig
from treadle.messages import Update
from treadle.text.chat import Chat

HELLO = [{"role": "user", "content": "hello"}]
NAMES = {"weather", "weather_now"}
STRICT = [{"type": "function", "function": {**t["function"], "strict": True}} for t in TOOLS]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


class Model:
    def __init__(self, format="hermes", markers="special"):
        self.loaded = chat_models.load(format, markers)
        self.frontend = chat_models.frontend(self.loaded)
        self.vocabulary = LLTokenizer(self.frontend.tokenizer.to_json(), eos_token=models.END)

    def replies(self, count=1, params=None, **chat):
        params = SamplingParams(n=count, **params or {})
        return self.frontend.prepare_chat(Chat(messages=HELLO, **chat), params)

    def allows(self, reply, text):
        matcher = LLMatcher(self.vocabulary, reply.job.grammar, log_level=0)
        for token in [*self.loaded.encode(text), models.END]:
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return True

    def ramble(self, reply, seed):
        """Any reply that the grammar allows, with a liking for markers."""
        matcher, draw = LLMatcher(self.vocabulary, reply.job.grammar), random.Random(seed)
        phrases = [self.loaded.encode(text) for text in (*chat_models.MARKERS, *'"}', "<|im_end|>")]
        tokens, wanted = [], []
        while models.END not in tokens[-1:]:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            if not (wanted and mask[wanted[0]]):
                wanted = list(draw.choice(phrases))
            if not mask[wanted[0]]:
                wanted = [draw.choice([token for token, bit in enumerate(mask) if bit])]
            tokens.append(wanted.pop(0))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return reply.add(Update(0, tokens, finish_reason="stop"))


def checked_calls(piece):
    calls = []
    for part in piece.parts:
        if part.kind == "call":
            calls.append([part.text, ""])
        elif part.kind == "arguments":
            calls[-1][1] += part.text
    for name, arguments in calls:
        schema = {"weather": WEATHER["parameters"], "weather_now": {"const": {}}}[name]
        jsonschema.validate(json.loads(arguments), schema)
    return calls


@pytest.mark.parametrize(
    ("format", "markers"),
    [*((f, "special") for f in chat_models.FORMATS), ("hermes", "added"), ("hermes", "spelled")],
)
def test_forced_and_strict_calls_are_always_valid(format, markers):
    model = Model(format, markers)
    forced = model.replies(25, tools=TOOLS, callable_tools=NAMES, must_call=True)
    pieces = [model.ramble(reply, seed) for seed, reply in enumerate(forced)]
    counts = [len(checked_calls(piece)) for piece in pieces]
    assert min(counts) == 1 < max(counts)
    assert not any(piece.joined("text") for piece in pieces)
    assert any(piece.joined("reasoning") for piece in pieces)
    if format != "unknown":
        free = model.replies(60, tools=STRICT, callable_tools=NAMES, one_call=True)
        counts = [len(checked_calls(model.ramble(reply, seed))) for seed, reply in enumerate(free)]
        assert set(counts) == {0, 1}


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
        Model().replies(params={field: value})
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
