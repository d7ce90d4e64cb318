"""Whatever the engine does to go faster, a job's tokens and logprobs stay the same to the bit."""

import functools
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace as replace_field

from tests.support import models
from treadle import TreadleError
from treadle.config import FORMATS, EngineConfig
from treadle.engine.engine import Engine
from treadle.engine.messages import Job
from treadle.engine.model import load_model


@functools.cache
def model_of(folder, format="sym_int8", threads=2, cache="float16"):
    settings = {"load_in_low_bit": format, "threads": threads, "kv_cache_dtype": cache}
    return load_model(EngineConfig(model="", max_num_seqs=2, **settings), folder)


def start(model, batches=None, blocks=None, **settings):
    def step(batch):
        if batches is not None:
            batches.append(batch)
        return model.step(batch)

    watched = replace(model, step=step, blocks=blocks or model.blocks)
    engine = Engine(watched, EngineConfig(model="", **settings))
    if batches is not None:
        batches.clear()
    return engine


def run(engine, jobs, arrivals=None):
    """Each job's tokens, scores and prompt scores. A job arrives before the step of that number."""
    results = defaultdict(lambda: ([], [], []))
    arrivals = arrivals or [0] * len(jobs)
    for step in range(5000):
        for job, arrival in zip(jobs, arrivals, strict=True):
            if arrival == step:
                engine.add(job)
        for update in engine.step():
            assert update.error is None
            parts = update.tokens, update.scores, update.prompt_scores
            for whole, part in zip(results[update.id], parts, strict=True):
                whole += part
        if step >= max(arrivals) and not engine.is_busy:
            assert engine.scheduler.pool.free == engine.model.blocks
            return [results[job.id] for job in jobs]
    raise AssertionError("the jobs did not end")


def alone(model, job):
    return run(start(model, speculative_method="off"), [job])[0]


def job_of(prompt, id=0, max_tokens=8, **settings):
    return Job(id=id, prompt=prompt, max_tokens=max_tokens, logprobs=3, **settings)


def computed(batches):
    return sum(len(batch.tokens) for batch in batches)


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
    format=st.sampled_from(FORMATS),
    cache=st.sampled_from(["float16", "int8"]),
    threads=st.sampled_from([1, 2, 5]),
    blocks=st.sampled_from([7, 9, 64]),
    budget=st.sampled_from([3, 17, 512]),
)
def test_batch_invariance(qwen, jobs, arrivals, format, cache, threads, blocks, budget):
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
    assert engine.scheduler.pool.free == engine.model.blocks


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


def test_non_finite_logits_fail_their_own_job_only(qwen):
    model = model_of(qwen)

    def step(batch):
        logits = model.step(batch)
        logits[batch.tokens[batch.logit_rows] == 299] = torch.nan
        return logits

    engine = start(replace(model, step=step))
    engine.add(job_of([299], 0))
    engine.add(job_of([1], 1))
    spoiled, sound = engine.step()
    assert ("non-finite" in spoiled.error, spoiled.tokens) == (True, [])
    assert (sound.error, len(sound.tokens)) == (None, 1)


def test_a_failed_step_is_an_error_and_the_engine_goes_on(qwen):
    engine = start(model_of(qwen))
    engine.add(job_of([10**6]))
    [update] = engine.step()
    assert "token ids must be" in update.error
    assert len(run(engine, [job_of([1])])[0][0]) == 8


@pytest.mark.parametrize("broken_size", [1, 64])
def test_a_kernel_that_fails_at_one_batch_size_stops_the_start(qwen, broken_size):
    model = model_of(qwen)

    def step(batch):
        if len(batch.tokens) == broken_size:
            raise RuntimeError("mismatched dtypes\n" + "tensor([0.1, 0.2])" * 1000)
        return model.step(batch)

    with pytest.raises(TreadleError, match=rf"on {broken_size} tokens .*mismatched dtypes\)"):
        start(replace(model, step=step))
