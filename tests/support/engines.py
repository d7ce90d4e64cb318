"""Engines in this process, and what a job gives when nothing disturbs it."""

import functools
from collections import defaultdict
from dataclasses import replace

from tests.support import models
from treadle.config import EngineConfig
from treadle.engine.engine import Engine
from treadle.engine.model import load_model
from treadle.messages import Job


@functools.cache
def tokenizer_json():
    return models.byte_tokenizer().backend_tokenizer.to_str()


@functools.cache
def model_of(folder, format="sym_int8", threads=1, cache="float16", copy=None):
    """Engines that run at the same time each need their own `copy`, with its own cache."""
    settings = {"load_in_low_bit": format, "threads": threads, "kv_cache_dtype": cache}
    return load_model(EngineConfig(model="", max_num_seqs=2, **settings), folder)


def with_blocks(model, blocks):
    """With fewer blocks in its first group."""
    shape = model.cache_shape
    fewer = replace(shape, blocks=(blocks or model.blocks, *shape.blocks[1:]))
    return replace(model, cache_shape=fewer)


def start(model, batches=None, blocks=None, **settings):
    def step(batch):
        if batches is not None:
            batches.append(batch)
        return model.step(batch)

    watched = replace(with_blocks(model, blocks), step=step)
    engine = Engine(watched, EngineConfig(model="", **settings))
    engine.use_tokenizer(tokenizer_json)
    if batches is not None:
        batches.clear()
    return engine


def run(engine, jobs, arrivals=None):
    """Each job's tokens, scores and prompt scores. A job arrives before the step of that number."""
    results = defaultdict(lambda: ([], [], []))
    arrivals = arrivals or [0] * len(jobs)
    for step in range(20_000):
        for job, arrival in zip(jobs, arrivals, strict=True):
            if arrival == step:
                engine.add(job)
        for update in engine.step():
            assert update.error is None
            parts = update.tokens, update.scores, update.prompt_scores
            for whole, part in zip(results[update.id], parts, strict=True):
                whole += part
        if step >= max(arrivals) and not engine.is_busy:
            assert engine.scheduler.cache.share_used == 0
            return [results[job.id] for job in jobs]
    raise AssertionError("the jobs did not end")


def alone(model, job):
    return run(start(model, speculative_method="off"), [job])[0]


def job_of(prompt, id=0, max_tokens=8, **settings):
    return Job(id=id, prompt=prompt, max_tokens=max_tokens, logprobs=3, **settings)


def computed(batches):
    return sum(len(batch.tokens) for batch in batches)
