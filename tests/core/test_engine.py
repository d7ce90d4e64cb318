"""Whatever the engine does to go faster, a job's tokens and logprobs stay the same to the bit."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace as replace_field

from tests.support import models
from tests.support.engines import alone, computed, job_of, model_of, run, start
from treadle import TreadleError
from treadle.config import FORMATS


@st.composite
def jobs_with_shared_prefixes(draw):
    jobs = []
    for id in range(draw(st.integers(1, 6))):
        stem = models.random_tokens(150, seed=draw(st.integers(0, 1)))[: draw(st.integers(0, 150))]
        loop = draw(st.lists(st.integers(0, 2), min_size=1, max_size=20))
        sampling = {
            "temperature": draw(st.sampled_from([0, 0.9])),
            "seed": draw(st.integers(0, 2)),
            "frequency_penalty": draw(st.sampled_from([0, 0.3])),
            "repetition_penalty": draw(st.sampled_from([1, 1.2])),
            # With only three likely tokens, drafts are made, and both accepted and refused.
            "logit_bias": draw(st.sampled_from([{}, {0: 30.0, 1: 30.0, 2: 28.0}])),
            "prompt_logprobs": draw(st.sampled_from([None, None, 2])),
            "end_tokens": draw(st.sampled_from([[], [2]])),
        }
        jobs.append(job_of(stem + loop, id, draw(st.integers(0, 50)), **sampling))
    return jobs


@settings(max_examples=80)
@given(
    jobs=jobs_with_shared_prefixes(),
    arrivals=st.lists(st.integers(0, 40), min_size=6, max_size=6),
    data=st.data(),
    cache=st.sampled_from(["float16", "int8"]),
    threads=st.sampled_from([1, 2, 5]),
    blocks=st.sampled_from([7, 9, 64]),
    budget=st.sampled_from([3, 17, 512]),
)
def test_batch_invariance(qwen, jobs, arrivals, data, cache, threads, blocks, budget):
    format = data.draw(st.sampled_from([f for f in FORMATS if f in model_of(qwen).device.formats]))
    wanted = [alone(model_of(qwen, format, 1, cache), job) for job in jobs]
    model = model_of(qwen, format, threads, cache)
    engine = start(model, blocks=blocks, max_num_batched_tokens=budget)
    assert run(engine, jobs, arrivals[: len(jobs)]) == wanted


def test_pre_empted_jobs_resume_unchanged(qwen):
    model, batches = model_of(qwen), []
    jobs = [job_of(models.random_tokens(30, id), id, 90, temperature=1) for id in range(4)]
    wanted = [alone(model, job) for job in jobs]
    assert run(start(model, batches, blocks=5, speculative_method="off"), jobs) == wanted
    assert computed(batches) > 4 * (30 + 89)  # so some were computed twice


@pytest.mark.parametrize(("shared", "recomputed"), [(110, 1), (70, 40), (64, 46), (2, 110)])
def test_a_cached_prefix_is_not_computed_again(qwen, shared, recomputed):
    first, batches = models.random_tokens(130), []
    second = job_of(first[:shared] + [299] * (110 - shared), max_tokens=1)
    wanted = alone(model_of(qwen), second)
    engine = start(model_of(qwen), batches)
    run(engine, [job_of(first)])
    batches.clear()
    assert run(engine, [second]) == [wanted]
    assert computed(batches) == recomputed


def test_choices_that_arrive_together_read_their_prompt_once(qwen):
    batches = []
    jobs = [job_of(models.random_tokens(129), id, max_tokens=1) for id in range(5)]
    run(start(model_of(qwen), batches), jobs)
    assert computed(batches) == 129 + 4


def test_a_long_prompt_is_read_in_chunks_while_streams_and_short_prompts_move(qwen):
    batches = []
    engine = start(model_of(qwen), batches, max_num_batched_tokens=32, speculative_method="off")
    engine.add(job_of([1], 0, max_tokens=100))
    engine.step()
    engine.add(job_of(models.random_tokens(600), 1))
    engine.add(job_of([2, 3], 2, max_tokens=1))
    moved = [{update.id for update in engine.step()} for _ in range(10)]
    assert moved == [{0, 2}] + [{0}] * 9
    assert [len(batch.tokens) for batch in batches[1:]] == [32] * 10


@pytest.mark.parametrize("steps", [0, 1, 20], ids=["queued", "in prefill", "decoding"])
def test_cancelling_frees_everything(qwen, steps):
    engine = start(model_of(qwen), max_num_batched_tokens=16)
    engine.add(job_of(models.random_tokens(100), max_tokens=500))
    for _ in range(steps):
        engine.step()
    engine.cancel(0)
    assert (engine.is_busy, engine.step()) == (False, [])
    assert engine.scheduler.cache.share_used == 0


def test_repeated_text_takes_fewer_steps_with_drafts(qwen):
    job, batches = job_of([5], max_tokens=100, logit_bias={7: 100.0}, temperature=1), []
    assert run(start(model_of(qwen), batches), [job]) == [alone(model_of(qwen), job)]
    assert len(batches) < 25


def test_drafts_stop_when_they_are_refused_or_the_batch_is_large(qwen):
    coin = dict.fromkeys(range(4), 100.0)
    job, batches = job_of([5], max_tokens=400, logit_bias=coin, temperature=5), []
    run(start(model_of(qwen), batches), [job])
    assert computed(batches) < 400 * 1.1
    jobs = [replace_field(job, id=id, max_tokens=30, logit_bias={7: 100.0}) for id in range(8)]
    run(start(model_of(qwen), batches), jobs)
    assert len(batches) == 30


def first_update(engine, job):
    engine.add(job)
    updates = []
    while engine.is_busy:
        updates += engine.step()
    return updates[0]


def test_only_jobs_with_the_same_salt_share_a_prefix(qwen):
    engine, prompt = start(model_of(qwen)), models.random_tokens(100)
    salts = [None, "a", "", "b", "a", None]
    cached = [first_update(engine, job_of(prompt, cache_salt=s)).cached_tokens for s in salts]
    assert cached == [0, 0, 0, 0, 96, 96]
    # Nor is a block that matches in part copied across.
    assert first_update(engine, job_of(prompt[:20], cache_salt="c")).cached_tokens == 0
    assert first_update(engine, job_of(prompt[:20], cache_salt="b")).cached_tokens == 19
    assert (engine.stats.prefix_queries, engine.stats.prefix_hits) == (640, 211)
    assert (engine.stats.prompt_tokens, engine.stats.generated_tokens) == (640, 64)


def test_without_prefix_caching_every_prompt_is_read_whole(qwen):
    batches, jobs = [], [job_of(models.random_tokens(100), id, 1) for id in range(3)]
    engine = start(model_of(qwen), batches, enable_prefix_caching=False)
    assert run(engine, jobs, [0, 0, 9]) == [alone(model_of(qwen), jobs[0])] * 3
    assert computed(batches) == 300


def run_with_errors(engine, jobs):
    tokens, errors = {job.id: [] for job in jobs}, {}
    for job in jobs:
        engine.add(job)
    while engine.is_busy:
        for update in engine.step():
            tokens[update.id] += update.tokens
            errors |= {update.id: update.error} if update.error else {}
    assert engine.stats.blocks_used == 0
    return tokens, errors


@pytest.mark.parametrize("fault", ["an injected fault", "non-finite"])
@pytest.mark.parametrize("culprits", [{0}, {3}, {1, 6}])
def test_a_fault_in_a_step_fails_only_the_jobs_that_cause_it(qwen, fault, culprits):
    model = model_of(qwen)

    def step(batch):
        logits = model.step(batch)
        if 299 in batch.tokens:
            logits[:] = torch.nan  # the other jobs' too
            if fault != "non-finite":
                raise RuntimeError(fault)
        return logits

    prompts = [[id + 1] * (5 + 20 * id) + [299] * (id in culprits) for id in range(7)]
    jobs = [job_of(p, id, temperature=1, logit_bias={299: -100.0}) for id, p in enumerate(prompts)]
    engine = start(replace(model, step=step), max_num_batched_tokens=64)
    tokens, errors = run_with_errors(engine, jobs)
    assert errors.keys() == culprits
    assert all(fault in error for error in errors.values())
    assert tokens == {job.id: [] if job.id in culprits else alone(model, job)[0] for job in jobs}


def test_a_fault_that_only_drafts_or_company_set_off_fails_nobody(qwen):
    model = model_of(qwen)

    def step(batch):
        if len(batch.logit_rows) > 1:
            raise RuntimeError("too many rows")
        return model.step(batch)

    jobs = [job_of([id], id, 20, logit_bias={7: 100.0}) for id in range(3)]
    assert run(start(replace(model, step=step)), jobs) == [alone(model, job) for job in jobs]


@pytest.mark.parametrize(
    ("prompt", "error"),
    [([10**6], "token ids must be"), ([2**40], "Overflow"), ([], "from 1 to"), ([1] * 99, "to 64")],
)
def test_a_job_that_cannot_run_is_an_error_and_the_engine_goes_on(qwen, prompt, error):
    engine = start(model_of(qwen), blocks=64 // model_of(qwen).kernels.cache.block_size)
    tokens, errors = run_with_errors(engine, [job_of(prompt), job_of([1], 1)])
    assert (errors.keys(), len(tokens[1])) == ({0}, 8)
    assert error in errors[0]


@pytest.mark.parametrize("broken_size", [1, 64])
def test_a_kernel_that_fails_at_one_batch_size_stops_the_start(qwen, broken_size):
    model = model_of(qwen)

    def step(batch):
        if len(batch.tokens) == broken_size:
            raise RuntimeError("mismatched dtypes\n" + "tensor([0.1, 0.2])" * 1000)
        return model.step(batch)

    with pytest.raises(TreadleError, match=rf"on {broken_size} tokens .*mismatched dtypes\)"):
        start(replace(model, step=step))
