"""The handle's decisions, with a real engine that dies in this process, so as to restart quickly.

tests/api/test_engine_faults.py has real deaths.
"""

import asyncio
import contextlib
import dataclasses
import random

import pytest
from llguidance import LLMatcher

from tests.support import models
from tests.support.engines import alone, job_of, model_of, tokenizer_json
from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.engine.engine import Engine
from treadle.engine.worker import introduce, take_turn
from treadle.workers import pool
from treadle.workers.child import Death
from treadle.workers.pool import EngineProcess

POISON = 299
HARMLESS = {"logit_bias": {POISON: -100.0}}


class Crash(BaseException):
    was_killed = False


class Kill(Crash):
    was_killed = True


@contextlib.asynccontextmanager
async def handle_on(folder, fault=lambda batch: None, load=lambda label: None, size=1, **settings):
    """`fault` sees each batch, and `load` each start. Either may raise Crash or Kill."""

    class Child:
        def __init__(self, stall_timeout, placement, label):
            self.label, self.model = label, model_of(folder, copy=label)
            self.inbox, self.at_work, self.is_warm = [], [], False

        def send(self, message):
            self.inbox.append(message)

        def note(self, job_ids):
            self.at_work = job_ids

        def step(self, batch):
            if self.is_warm:
                fault(batch)
            return self.model.step(batch)

        async def run(self, config, folder, receive):
            try:
                await asyncio.sleep(0 if size == 1 else 0.05)
                load(self.label)
                model = dataclasses.replace(self.model, step=self.step)
                engine = Engine(model, config, self.note)
                self.is_warm = True
                receive(introduce(engine, config))
                while True:
                    # Messages take a turn to arrive, as they may over a socket.
                    messages, self.inbox = self.inbox, []
                    await asyncio.sleep(0)
                    receive(take_turn(engine, messages))
            except Crash as crash:
                return Death("It died.", self.at_work, crash.was_killed)

    handle = EngineProcess(placements=[None] * size, child=Child)
    handle.use_tokenizer(tokenizer_json)
    async with asyncio.timeout(300), asyncio.TaskGroup() as tasks:
        running = tasks.create_task(handle.run(EngineConfig(model="", **settings), folder))
        await handle.ready
        yield handle
        running.cancel()


async def read(updates):
    """A job's tokens, scores and prompt scores, or its error."""
    result = ([], [], [])
    while not (update := await updates.get()).error:
        parts = update.tokens, update.scores, update.prompt_scores
        for whole, part in zip(result, parts, strict=True):
            whole += part
        if update.finish_reason:
            return result
    return update.error


async def ask(handle, job):
    with handle.submit([job]) as updates:
        return await read(updates)


def serve(folder, jobs, *faults, **settings):
    async def main():
        async with handle_on(folder, *faults, **settings) as handle:
            results = await asyncio.gather(*(ask(handle, job) for job in jobs))
            assert handle.open_jobs == 0
            return results, handle.stats

    return asyncio.run(main())


def varied_jobs():
    kinds = [
        {},
        {"temperature": 1, "seed": 3, "top_p": 0.9},
        {"temperature": 1, "frequency_penalty": 1, "repetition_penalty": 1.3},
        {"min_tokens": 25, "end_tokens": [5], "logit_bias": {5: 100.0, POISON: -100.0}},
        {"prompt_logprobs": 2},
        {"temperature": 2, "grammar": LLMatcher.grammar_from_regex("([a-c]{3}-é){6}")},
    ]
    return [
        job_of([1, *models.random_tokens(20 + 30 * id, id)], id, 40, **HARMLESS | kind)
        for id, kind in enumerate(kinds)
    ]


def without_poison(jobs):
    for job in jobs:
        job.prompt = [token % POISON for token in job.prompt]
    return jobs


@pytest.mark.parametrize("seed", range(3))
def test_ten_kills_at_any_moment_change_no_reply(qwen, seed):
    jobs, dice, kills = varied_jobs(), random.Random(seed), []

    def fault(batch):
        # Four kills of one job that is alone in its batch and gains no token would convict it.
        is_fair = len(kills) < 3 or len(batch.starts) > 2
        if len(kills) < 10 and is_fair and dice.random() < 0.4:
            kills.append(batch)
            raise Kill

    results, stats = serve(qwen, jobs, fault)
    assert results == [alone(model_of(qwen), job) for job in jobs]
    assert stats.restarts == 10
    assert stats.generated_tokens == sum(len(tokens) for tokens, _, _ in results)


def test_ten_kills_in_a_row_with_no_step_between_blame_nobody(qwen):
    jobs, kills = varied_jobs(), []

    def fault(batch):
        if len(kills) < 10:
            kills.append(batch)
            raise Kill

    assert serve(qwen, jobs, fault)[0] == [alone(model_of(qwen), job) for job in jobs]


@pytest.mark.parametrize(("death", "restarts"), [(Crash, 3), (Kill, 5)])
@pytest.mark.parametrize("place", [0, 6])
def test_a_job_that_keeps_killing_the_engine_fails_alone(qwen, death, restarts, place):
    def fault(batch):
        if POISON in batch.tokens:
            raise death

    jobs = without_poison(varied_jobs())
    wanted = [alone(model_of(qwen), job) for job in jobs]
    jobs.insert(place, job_of([1, POISON], 9))
    results, stats = serve(qwen, jobs, fault)
    assert "keeps stopping the engine" in results.pop(place)
    assert (results, stats.restarts) == (wanted, restarts)


def test_a_job_that_crashes_the_engine_only_now_and_then_is_found_too(qwen):
    steps = []

    def fault(batch):
        if POISON in batch.tokens:
            steps.append(batch)
            if len(steps) % 5 == 0:
                raise Crash

    jobs = [job_of([1], 0, 200, logit_bias={POISON: 100.0}), job_of([2], 1, 200, **HARMLESS)]
    [error, result], stats = serve(qwen, jobs, fault, speculative_method="off")
    assert "keeps stopping the engine" in error
    assert (result, stats.restarts) == (alone(model_of(qwen), jobs[1]), 5)


def test_a_crash_that_needs_company_fails_nobody(qwen):
    def fault(batch):
        if len(batch.starts) > 2:
            raise Crash

    jobs = varied_jobs()[:3]
    assert serve(qwen, jobs, fault)[0] == [alone(model_of(qwen), job) for job in jobs]


def test_many_fatal_choices_of_one_request_cost_no_more_restarts_than_one(qwen):
    def fault(batch):
        raise Crash

    async def main():
        async with handle_on(qwen, fault) as handle:
            with handle.submit([job_of([1], id) for id in range(20)]) as updates:
                assert all([(await updates.get()).error for _ in range(20)])
            assert handle.stats.restarts == 3

    asyncio.run(main())


def test_restarts_that_keep_failing_end_with_the_cause(qwen):
    loads, replies = [], []

    def load(label):
        loads.append(None)
        if len(loads) > 1:
            raise Crash

    def fault(batch):
        raise Kill

    async def main():
        async with handle_on(qwen, fault, load) as handle:
            with handle.submit([job_of([1])]) as updates:
                while not handle.outage:
                    await asyncio.sleep(0)
                assert handle.outage.message == "The engine is restarting. It died."
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Future()
                replies.extend([await read(updates), await ask(handle, job_of([1], 1))])

    with pytest.RaisesGroup(pytest.RaisesExc(TreadleError, match="keep failing. It died.")):
        asyncio.run(main())
    assert len(loads) == 1 + 3
    assert ["keep failing" in reply for reply in replies] == [True, True]


def test_a_reader_that_falls_behind_holds_no_blocks_and_misses_nothing(qwen, monkeypatch):
    monkeypatch.setattr(pool, "MOST_UNREAD", 10)
    slow, quick = (job_of([id], id, 95, temperature=1) for id in range(2))

    async def main():
        async with handle_on(qwen) as handle:
            with handle.submit([slow]) as updates:
                assert await ask(handle, quick) == alone(model_of(qwen), quick)
                stats = handle.stats
                assert (updates.qsize(), stats.waiting, stats.blocks_used) == (10, 1, 0)
                return await read(updates)

    assert asyncio.run(main()) == alone(model_of(qwen), slow)


def test_a_job_that_cannot_cross_the_socket_fails_alone(qwen):
    jobs = [job_of([True], 0), job_of([1], 1, cache_salt="\ud800"), job_of([1], 2, seed=2**70)]
    results, stats = serve(qwen, [*jobs, job_of([1], 3)])
    assert ["malformed" in result for result in results] == [True, True, True, False]
    assert stats.restarts == 0


def test_a_prompt_goes_where_it_is_cached_and_its_choices_go_together(qwen):
    async def first_updates(handle, seeds):
        jobs = [job_of(models.random_tokens(100, seed), id, 1) for id, seed in enumerate(seeds)]
        with handle.submit(jobs) as updates:
            return sorted([await updates.get() for _ in jobs], key=lambda update: update.id)

    async def main():
        async with handle_on(qwen, size=2) as handle:
            updates = await first_updates(handle, [0, 0, 0, 1, 1, 1])
            assert [update.engine for update in updates] == ["0"] * 3 + ["1"] * 3
            for seed in (1, 1, 0, 0):
                [update] = await first_updates(handle, [seed])
                assert (update.engine, update.cached_tokens) == (str(seed), 96)
            assert [each.stats.generated_tokens for each in handle.members.values()] == [5, 5]
            assert handle.stats.generated_tokens == 10
            assert handle.description.blocks == 2 * model_of(qwen).blocks

    asyncio.run(main())


def test_an_engine_that_cannot_be_restarted_leaves_its_jobs_to_the_other(qwen):
    jobs, steps, dead = varied_jobs(), [], []

    def fault(batch):
        steps.append(batch)
        if len(steps) == 20:
            raise Kill

    def load(label):
        if len(steps) >= 20:
            dead.append(label)
            raise Crash

    async def main():
        async with handle_on(qwen, fault, load, size=2) as handle:
            results = await asyncio.gather(*(ask(handle, job) for job in jobs))
            while not dead or handle.members[dead[0]].outage.state != "stopped":
                await asyncio.sleep(0.01)
            assert handle.outage is None
            return [*results, await ask(handle, jobs[0])]

    assert asyncio.run(main()) == [alone(model_of(qwen), job) for job in [*jobs, jobs[0]]]


def test_blame_follows_a_job_from_engine_to_engine(qwen):
    def fault(batch):
        if POISON in batch.tokens:
            raise Crash

    jobs = without_poison(varied_jobs())
    [error, *results], stats = serve(qwen, [job_of([POISON], 9), *jobs], fault, size=3)
    assert "keeps stopping the engine" in error
    assert (results, stats.restarts) == ([alone(model_of(qwen), job) for job in jobs], 3)
