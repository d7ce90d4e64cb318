"""The engine's promises hold for experts, recurrent layers and windows too, to the bit."""

import logging
from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_field

from tests.support import families, models
from tests.support.engines import alone, computed, job_of, model_of, run, start
from treadle.config import EngineConfig
from treadle.engine.model import load_model
from treadle.engine.worker import introduce

# One of each mixture of what layers keep.
KINDS = ("qwen3_5_moe", "lfm2", "gpt_oss", "gemma4")
# With one token likely and one less so, drafts are made, and both accepted and refused.
REPETITIVE = {"logit_bias": {0: 1000.0, 1: 965.0}, "temperature": 20}


def model(name, threads=1):
    return model_of(families.folder_of(name), "sym_int4", threads)


def crowd():
    stem = models.random_tokens(100)
    prompts = [stem, stem[:70] + [1, 2] * 9, stem[:3], stem]
    return [job_of(p, id, 45, seed=id, **REPETITIVE) for id, p in enumerate(prompts)]


@pytest.mark.parametrize("name", families.SMALL)
def test_chunks_drafts_and_company_change_nothing(name):
    assert model(name).interpreted_because is None
    wanted = [alone(model(name), job) for job in crowd()]
    engine = start(model(name), max_num_batched_tokens=17)
    assert run(engine, crowd(), [0, 0, 3, 30]) == wanted
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert engine.stats.prefix_hits > 0


@pytest.mark.parametrize("name", KINDS)
def test_pre_empted_jobs_resume_unchanged_on_more_threads(name):
    wanted = [alone(model(name), job) for job in crowd()]
    jobs = [replace_field(job, cache_salt=str(job.id)) for job in crowd()]
    engine = start(model(name, threads=3), blocks=8)
    assert run(engine, jobs) == wanted
    assert engine.stats.preemptions > 0


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_that_fails_after_its_work_is_done_is_not_applied_twice(name):
    sound, failures = model(name), []
    wanted = [alone(sound, job) for job in crowd()]

    def step(batch):
        logits = sound.step(batch)
        failures.append(len(batch.starts) > 2 and len(failures) % 3 == 0)
        if failures[-1]:
            raise RuntimeError("a late fault")
        return logits

    assert run(start(replace(sound, step=step)), crowd()) == wanted
    assert sum(failures) > 5


@pytest.mark.parametrize("name", KINDS)
def test_a_job_goes_on_in_a_new_engine_as_it_would_have(name):
    job = crowd()[0]
    tokens, scores, _ = alone(model(name), job)
    resumed = replace_field(job, generated=tokens[:20])
    assert run(start(model(name)), [resumed]) == [(tokens[20:], scores[20:], [])]


@pytest.mark.parametrize("name", KINDS)
def test_a_next_turn_and_a_new_conversation_reuse_nine_tenths(name):
    def turn(prompt):
        settings = {"end_tokens": [models.END], "min_tokens": 40}
        return job_of([*prompt, models.END, 5, 6], max_tokens=40, **settings)

    system, batches = [*models.random_tokens(400), models.END], []
    first = turn(system + models.random_tokens(150, seed=1))
    reply, _, _ = alone(model(name), first)
    shared = {"next turn": first.prompt + reply, "new conversation": system}
    later = {case: turn(prefix + [7] * 30) for case, prefix in shared.items()}
    cold = {case: alone(model(name), job) for case, job in later.items()}

    engine = start(model(name), batches, speculative_method="off")
    run(engine, [first])
    for case, job in later.items():
        batches.clear()
        assert run(engine, [job]) == [cold[case]]
        assert len(job.prompt) + 39 - computed(batches) >= 0.9 * len(shared[case])


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4"])
def test_a_long_sequence_runs_in_a_few_windowed_blocks(name):
    job, roomy = job_of(models.random_tokens(900), max_tokens=60), model(name)
    shape = roomy.cache_shape
    assert any(shape.windows)
    blocks = tuple(6 if w else n for n, w in zip(shape.blocks, shape.windows, strict=True))
    tight = replace(roomy, cache_shape=replace(shape, blocks=blocks, step_tokens=64))
    assert run(start(tight, max_num_batched_tokens=64), [job]) == [alone(roomy, job)]


def test_the_log_and_the_status_name_the_ops_that_are_interpreted(version_one, caplog):
    config = EngineConfig(model="", backend=version_one, max_num_seqs=1, threads=1)
    with caplog.at_level(logging.INFO, "treadle"):
        old = load_model(config, families.folder_of("qwen3_5"))
    why = "the device does not compile CausalConv, DeltaRule, Multiply"
    assert f"Step: interpreted, since {why}" in caplog.text
    described = introduce(start(old), config).description
    assert (described.execution, described.interpreted_because) == ("interpreted", why)
    assert introduce(start(model("qwen3_5")), config).description.execution == "compiled"
