"""Grammars in the engine. Python's own parsers judge the text."""

import json
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from msgspec.structs import replace

from tests.support import models
from tests.support.engines import alone, job_of, model_of, run, start, tokenizer_json

END, START = models.END, models.END - 1
TOKENIZER = models.byte_tokenizer()
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["é", "xy"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
regex, lark = LLMatcher.grammar_from_regex, LLMatcher.grammar_from_lark


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def updates_of(engine, *jobs):
    for job in jobs:
        engine.add(job)
    updates = []
    while engine.is_busy:
        updates += engine.step()
    return updates


def outcome(qwen, grammar, max_tokens=60, **settings):
    job = job_of([1], 0, max_tokens, grammar=grammar, **{"end_tokens": [END], **settings})
    updates = updates_of(start(model_of(qwen)), job)
    tokens = [token for update in updates for token in update.tokens]
    return tokens, updates[-1].finish_reason or updates[-1].error


def test_choices_follow_a_schema_each_in_its_own_way(qwen):
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
    jobs = [job_of([1], id, 60, grammar=grammar, temperature=5, seed=id) for id in range(24)]
    replies = [json.loads(TOKENIZER.decode(r[0])) for r in run(start(model_of(qwen)), jobs)]
    seen = {(reply["a"], reply["b"]) for reply in replies}
    assert seen == {(a, b) for a in ("é", "xy") for b in (True, False)}


def test_a_mask_is_the_same_as_a_bias_and_leaves_logprobs_alone(qwen):
    job = job_of([1], 0, 30, temperature=1, top_k=4, frequency_penalty=0.5)
    banned = dict.fromkeys(set(range(models.VOCABULARY)) - set(ids("0123456789")), -1e30)
    masked = alone(model_of(qwen), replace(job, grammar=regex("[0-9]+")))
    assert masked == alone(model_of(qwen), replace(job, logit_bias=banned))


@settings(max_examples=12)
@given(seed=st.integers(0, 99), blocks=st.sampled_from([5, 64]), cut=st.integers(1, 30))
def test_drafts_pre_emption_and_resumption_change_nothing(qwen, seed, blocks, cut):
    pattern = "(abcabc(d|ef)){8,12}"
    sampling = {"temperature": 2, "end_tokens": [END], "repetition_penalty": 1.1}
    jobs = [
        job_of(models.random_tokens(30, id), id, 110, grammar=regex(pattern), seed=seed, **sampling)
        for id in range(3)
    ]
    wanted = [alone(model_of(qwen), job) for job in jobs]
    for tokens, _, _ in wanted:
        assert re.fullmatch(pattern, TOKENIZER.decode(tokens, skip_special_tokens=True))
    engine = start(model_of(qwen), blocks=blocks)
    assert run(engine, jobs) == wanted
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert bool(engine.stats.preemptions) == (blocks == 5)
    tokens, scores, _ = wanted[0]
    assert run(engine, [replace(jobs[0], generated=tokens[:cut])]) == [
        (tokens[cut:], scores[cut:], [])
    ]


@pytest.mark.parametrize("end", [END, START, 299])
def test_any_end_token_may_come_once_the_text_is_whole_and_not_before(qwen, end):
    eager = {"end_tokens": [END, START, 299], "logit_bias": {end: 100.0}}
    assert outcome(qwen, regex("a{3,}"), **eager) == ([*ids("aaa"), end], "stop")
    assert outcome(qwen, regex("a{3,}"), min_tokens=5, **eager) == ([*ids("aaaaa"), end], "stop")


def test_a_text_that_cannot_go_on_ends(qwen):
    assert outcome(qwen, regex("abc"), max_tokens=3) == (ids("abc"), "stop")
    assert outcome(qwen, regex("abc"), max_tokens=2) == (ids("ab"), "length")
    assert outcome(qwen, regex("abc"), min_tokens=9) == (ids("abc"), "stop")
    assert outcome(qwen, regex("abc"), end_tokens=[]) == (ids("abc"), "stop")
    assert outcome(qwen, lark('start: ""')) == ([], "stop")


def test_padding_and_special_tokens_come_only_by_name(qwen):
    tempting = dict.fromkeys(range(START, models.VOCABULARY), 100.0)
    tokens, _ = outcome(qwen, regex("(.|\n){20}"), logit_bias=tempting)
    assert max(tokens) < START
    named = lark(f'start: "a" <|im_start|> "b" <[{END}]>')
    assert outcome(qwen, named) == ([*ids("a"), START, *ids("b"), END], "stop")


def test_an_ordinary_added_token_is_text(qwen):
    loaded, engine = models.byte_tokenizer(), start(model_of(qwen))
    loaded.add_tokens(["<table>"])
    [table] = loaded.encode("<table>")
    engine.use_tokenizer(loaded.backend_tokenizer.to_str)
    grammar, eager = regex("a=(<table>|b){2}!"), {table: 100.0}
    updates = updates_of(engine, job_of([1], 0, 20, grammar=grammar, logit_bias=eager))
    tokens = [token for update in updates for token in update.tokens]
    assert tokens == [*ids("a="), table, table, *ids("!")]


def test_a_stop_token_never_cuts_the_text_short(qwen):
    [comma] = ids(",")
    tokens, reason = outcome(qwen, regex("[a,]{4}"), end_tokens=[comma], logit_bias={comma: 100.0})
    assert (tokens, reason) == (ids("aaaa"), "stop")
    assert "allows no token" in outcome(qwen, regex("a,b"), end_tokens=[comma])[1]


def test_a_grammar_that_fails_is_an_error_for_its_job_alone(qwen):
    # Ever more ways to parse the text, until the parser's limit is reached.
    ambiguous = lark('start: x "!"\nx: ' + " | ".join("x " * n for n in range(2, 30)) + ' | "a"')
    a = {ids("a")[0]: 100.0}
    jobs = [job_of([1], 0, 900, grammar=ambiguous, logit_bias=a), job_of([1], 1, grammar="{")]
    sound = job_of([1], 2, grammar=regex("a+"))
    last = {update.id: update for update in updates_of(start(model_of(qwen)), *jobs, sound)}
    assert ["grammar" in last[id].error for id in (0, 1)] == [True, True]
    assert (last[2].error, last[2].finish_reason) == (None, "length")


def test_others_are_served_while_a_grammar_compiles(qwen):
    engine, gate = start(model_of(qwen)), threading.Event()
    engine.use_tokenizer(lambda: gate.wait(60) and tokenizer_json())
    for job in (job_of([1], 0, grammar=regex("ab")), job_of([1], 1, grammar=regex("c"))):
        engine.add(job)
    engine.add(job_of([1], 2, 1))
    assert [(update.id, update.finish_reason) for update in engine.step()] == [(2, "length")]
    engine.cancel(1)
    gate.set()
    assert [token for update in updates_of(engine) for token in update.tokens] == ids("ab")
