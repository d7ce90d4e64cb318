"""Schemas as pydantic, zod and agents write them. `jsonschema` judges what their grammars allow."""

import datetime
import json
import os
import random
import signal
import subprocess
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Network
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from treadle import InvalidRequestError
from treadle.text.structured import checking
from treadle.text.structured.checking import GrammarChecker
from treadle.text.structured.shapes import json_shape

BYTES = LLTokenizer("byte")
SAFE = 2**53 - 1


class Color(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Pack(BaseModel):
    kind: Literal["pack"]
    members: list[Annotated["Cat | Pack", Field(discriminator="kind")]]


class Everything(BaseModel):
    path: Path
    id: UUID
    id4: pydantic.UUID4
    price: Decimal
    money: Annotated[Decimal, Field(max_digits=5, decimal_places=2)]
    when: datetime.datetime
    day: datetime.date
    hour: datetime.time
    wait: datetime.timedelta
    tags: set[str]
    pair: tuple[int, str]
    row: tuple[float, ...]
    counts: dict[str, int]
    by_color: dict[Color, int]
    by_code: dict[Annotated[str, Field(pattern="^[A-Z]{2}$")], bool]
    email: Annotated[str, Field(json_schema_extra={"format": "email"})]
    site: pydantic.HttpUrl
    secret: pydantic.SecretStr
    data: bytes
    host: IPv4Address
    network: IPv6Network
    share: Annotated[float, Field(gt=0, le=1)]
    even: Annotated[int, Field(multiple_of=2, ge=0, lt=2**63)]
    either: int | str | None
    anything: Any
    pet: Annotated[Cat | Pack, Field(discriminator="kind")]


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def string(**keywords):
    return {"type": "string", **keywords}


ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    **record(
        count={"type": "integer", "minimum": -SAFE, "maximum": SAFE},
        names={"type": "object", "propertyNames": string(), "additionalProperties": string()},
        email=string(format="email", pattern=r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+\.[a-z]{2,}$"),
        key=string(format="cuid2", pattern="^[0-9a-z]+$"),
        pair={"type": "array", "items": [string(), {"type": "null"}], "additionalItems": False},
        tree={"$ref": "#/definitions/tree"},
        again={"$ref": "#/properties/key"},
        optional={"anyOf": [{"not": {}}, string()]},
    ),
    "definitions": {
        "tree": record(twigs={"type": "array", "items": {"$ref": "#/definitions/tree"}})
    },
}
AGENT = record(
    content=string(minLength=1, maxLength=524288),
    title=string(maxLength=200),
    offset={"type": "integer", "format": "uint64", "minimum": 0, "maximum": 2**64 - 1},
    nothing={"type": "object", "properties": {}, "additionalProperties": False},
    whatever={"type": "object"},
)


def shaped(schema, checker=None):
    """The schema that is enforced, once the checker has passed its grammar."""
    checker = checker or GrammarChecker()
    grammar = json_shape(schema, "schema", checker).grammar
    checker.check([("schema", json.dumps({"grammars": [grammar]}))])
    return grammar["json_schema"]


def relaxed(schema):
    return {key: value for key, value in shaped(schema).items() if key != "x-guidance"}


def strictly(schema):
    grammar = json_shape(schema, "schema").grammar
    GrammarChecker().check([("schema", json.dumps({"grammars": [grammar]}))])


def matcher_of(schema):
    return LLMatcher(BYTES, json.dumps({"grammars": [{"json_schema": schema}]}), log_level=0)


def draw(schema, seed):
    """Any value that the grammar allows, with a liking for what closes one."""
    matcher, chance, text = matcher_of(schema), random.Random(seed), bytearray()
    while not matcher.is_stopped():
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256])
        closing = [byte for byte in b'"]},@' if byte in allowed]
        byte = chance.choice(closing if closing and chance.random() < 0.5 else allowed.tolist())
        assert matcher.consume_token(byte), matcher.get_error()
        text.append(byte)
    return json.loads(text)


def allows(schema, text):
    matcher = matcher_of(schema)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def logged(caplog):
    return sorted(entry.args[0] for entry in caplog.records)


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        (
            Everything.model_json_schema(),
            {
                "discriminator",
                "format",
                "exclusiveMaximum",
                "oneOf",
                "pattern",
                "propertyNames",
                "uniqueItems",
            },
        ),
        (ZOD, {"format", "not", "pattern"}),
        (AGENT, {"maxLength", "maximum"}),
    ],
    ids=["pydantic", "zod", "agent"],
)
def test_whatever_is_drawn_fits_the_relaxed_schema(schema, keywords, caplog):
    before = json.dumps(schema)
    enforced = shaped(schema)
    assert json.dumps(schema) == before
    assert set(logged(caplog)) <= keywords
    validator = jsonschema.validators.validator_for(enforced)(enforced)
    original = jsonschema.validators.validator_for(schema)(schema)
    for seed in range(8):
        value = draw(enforced, seed)
        validator.validate(value)
        assert {error.validator for error in original.iter_errors(value)} <= keywords | {
            "anyOf",
            "enum",
        }


def test_a_pydantic_model_keeps_all_that_can_be_enforced():
    schema = Everything.model_json_schema()
    fields = shaped(schema)["properties"]
    changed = {name for name, field in schema["properties"].items() if fields[name] != field}
    # Whether a Decimal has a pattern, and what it is, depends on pydantic's version.
    assert changed - {"price", "money"} == {
        *("path", "id4", "secret", "data", "network"),  # formats, of which id4's became a pattern
        *("tags", "by_color", "even"),
    }


def test_a_pydantic_models_own_json_is_allowed():
    value = Everything(
        **{"path": "/a", "id": UUID(int=1), "id4": UUID(int=1, version=4), "price": "-1.5"},
        **{"money": "12.25", "when": "2020-01-02T03:04:05Z", "day": "2020-01-02"},
        **{"hour": "03:04:05Z", "wait": 90, "tags": {"a", "b"}, "pair": (1, "a"), "row": (0.5,)},
        **{"counts": {"a": 1}, "by_color": {"red": 1}, "by_code": {"NO": True}, "email": "a@b.no"},
        **{"site": "https://a.no/b", "secret": "s", "data": b"d", "host": "10.0.0.1"},
        **{"network": "::/0", "share": 0.5, "even": 4, "either": None, "anything": [{}]},
        pet={"kind": "pack", "members": [{"kind": "cat", "lives": 9}]},
    ).model_dump_json()
    enforced = shaped(Everything.model_json_schema())
    assert allows(enforced, value)
    assert not allows(enforced, value.replace('"lives":9', '"lives":10'))
    assert not allows(enforced, value.replace("-4000-", "-1000-"))


OVERLAPPING = [{"type": "integer"}, {"minimum": 1}]


@pytest.mark.parametrize(
    ("kept", "lost", "instead"),
    [
        ({"type": "array", "maxItems": 3}, {"uniqueItems": True}, {}),
        ({"type": "array"}, {"contains": string()}, {}),
        (string(minLength=2, pattern="^a+$"), {"format": "path"}, {}),
        (string(format="date"), {"pattern": r"(.)\1"}, {}),
        (
            string(),
            {"pattern": r"^(?!(a|[)])\))\(?[(?=]\b(?<=b)"},
            {"pattern": r"^(?:)\(?[(?=](?:)(?:)"},
        ),
        (string(minLength=1), {"maxLength": SAFE}, {}),
        ({"type": "integer", "minimum": 0}, {"maximum": 2**63 - 1}, {}),
        ({"type": "integer"}, {"enum": [1, 2**60 + 1]}, {}),
        ({"type": "number", "minimum": 0}, {"maximum": 1.7e308}, {}),
        ({"type": "number", "maximum": 5}, {"multipleOf": 1e-12}, {}),
        ({"type": "object", "maxProperties": 2}, {"propertyNames": {"maxLength": 2}}, {}),
        ({"properties": {"a": {}, "b": {}}}, {"minProperties": 1}, {}),
        ({"type": "object"}, {"dependentRequired": {"a": ["b"]}}, {}),
        ({"type": "object"}, {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}),
        ({"type": "object"}, {"$schema": "urn:a-draft-to-come"}, {}),
        ({"type": "object"}, {"$ref": "urn:elsewhere"}, {}),
        ({}, {"oneOf": OVERLAPPING}, {"anyOf": OVERLAPPING}),
        ({"anyOf": [{"maximum": 5}]}, {"oneOf": OVERLAPPING}, {"allOf": [{"anyOf": OVERLAPPING}]}),
        (
            {"type": "object", "additionalProperties": False},
            {"patternProperties": {"^(?!_)": string()}},
            {"additionalProperties": {"anyOf": [string(), False]}},
        ),
    ],
    ids=lambda value: "-".join(value),
)
def test_only_what_cannot_be_enforced_goes_and_strict_names_it(kept, lost, instead, caplog):
    assert relaxed(kept | lost) == kept | instead
    assert logged(caplog) == sorted(lost)
    with pytest.raises(InvalidRequestError) as caught:
        strictly(kept | lost)
    assert f"(its {' and '.join(sorted(lost))}" in str(caught.value)


def test_names_and_values_are_never_taken_for_keywords(caplog):
    lookalike = {"uniqueItems": True, "format": "path", "not": None, "maximum": 2**60}
    names = ("not", "format", "pattern", "uniqueItems", "if", "oneOf", "maximum", "$schema")
    schema = {
        **record(
            **{name: {"type": "integer", "default": 2**60} for name in names},
            properties={"const": {"uniqueItems": False, "not": None}, "examples": [lookalike]},
            far={"$ref": "#/components/not"},
        ),
        "$defs": {"contains": string()},
        "components": {"not": {"type": "array"}},
    }
    strictly(schema)
    assert (
        relaxed(schema | {"components": {"not": {"type": "array", "uniqueItems": True}}}) == schema
    )
    assert logged(caplog) == ["uniqueItems"]


def test_what_forbids_nothing_is_no_loss_even_when_strict(caplog):
    schema = {"propertyNames": string(), "uniqueItems": False, "required": None, "maxLength": 5.0}
    strictly(schema)
    assert json.dumps(relaxed(schema)) == '{"maxLength": 5}'
    assert not caplog.records


@pytest.mark.parametrize("beside", [{"deprecated": True}, {"x-order": 1}, {"type": "array"}])
def test_a_recursive_reference_may_have_other_keys_beside_it(beside):
    tree = {"type": "array", "items": {"$ref": "#/$defs/tree", **beside}}
    enforced = shaped({"$ref": "#/$defs/tree", "$defs": {"tree": tree}})
    assert [allows(enforced, text) for text in ("[[],[[]]]", "[[1]]")] == [True, False]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (string(minLength=5, maxLength=2, format="path"), "greater than maxLength"),
        ({"type": "text", "format": "path"}, "Invalid type"),
        ({"$ref": "#/$defs/gone"}, "gone"),
    ],
)
def test_a_mistake_is_not_relaxed_away(schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        shaped(schema)


def test_the_log_has_each_keyword_once_and_none_of_the_schema(caplog):
    checker = GrammarChecker()
    for name in ("private", "secret", "secret"):
        shaped(record(**{name: string(format=name), "b": string(format="path")}), checker)
    assert logged(caplog) == ["format"]
    assert "private" not in caplog.text


def test_many_like_fields_are_judged_together_and_unlike_ones_apart():
    paths = [string(format="path", title=str(i)) for i in range(1000)]
    others = [string(format="date"), {"type": "integer", "format": "path"}]
    options = shaped({"anyOf": paths + others})["anyOf"]
    assert [option for option in options if "format" in option] == others


def test_the_search_for_what_to_relax_has_a_limit(monkeypatch):
    monkeypatch.setattr(checking, "_SEARCH_SECONDS", 0)
    with pytest.raises(InvalidRequestError, match="too slow"):
        shaped(string(format="path"))


def test_a_long_string_outlasts_a_huge_max_length():
    enforced = shaped(string(maxLength=524288))
    assert allows(enforced, json.dumps("a" * 300_000))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_stop_the_server_does_not_fail_a_check(monkeypatch, number):
    class Signalled(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            os.kill(self.pid, number)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    assert relaxed(string(format="path")) == string()
    assert number not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
