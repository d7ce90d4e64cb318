"""The scheduler and the block pool, with a make-believe cache that records what each slot holds."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from treadle.engine.cache.blocks import BlockPool
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Sequence
from treadle.messages import Job

SIZE, BLOCKS = 6, 8
STEMS = [[0] * 30, [0] * 10 + [1] * 20, [0, 1] * 15]


class Scheduling(RuleBasedStateMachine):
    @initialize(
        sequences=st.integers(1, 5),
        spare=st.sampled_from([1, 5, 64]),
        speculate=st.booleans(),
        cache_prefixes=st.sampled_from([True, True, False]),
    )
    def start(self, sequences, spare, speculate, cache_prefixes):
        self.pool = BlockPool(BLOCKS, SIZE)
        self.budget = sequences + spare
        self.scheduler = Scheduler(
            self.pool, sequences, lambda _: self.budget, speculate, cache_prefixes
        )
        self.slots = {}
        self.open = []

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.integers(1, 30),
        max_tokens=st.integers(0, 19),
        salt=st.sampled_from([None, None, "a"]),
        scored=st.sampled_from([None, None, None, 0]),
        copies=st.integers(1, 3),
    )
    def add(self, stem, length, max_tokens, salt, scored, copies):
        settings = {"max_tokens": max_tokens, "cache_salt": salt, "prompt_logprobs": scored}
        for _ in range(copies):
            self.open.append(sequence := Sequence(Job(id=0, prompt=stem[:length], **settings)))
            self.scheduler.add(sequence)

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        self.scheduler.remove(self.open.pop(index % len(self.open)))

    @rule(token=st.integers(0, 1), times=st.integers(1, 8))
    def steps(self, token, times):
        for _ in range(times):
            self.step(token)
            self.blocks_are_accounted_for()
            self.each_sequence_reads_its_own_history()

    def step(self, token):
        plan = self.scheduler.schedule()
        assert bool(plan.slices) == bool(self.open)
        assert sum(part.count + len(part.draft) for part in plan.slices) <= self.budget
        for _, source, target in plan.copies:
            self.slots |= {(target, i): self.slots.get((source, i)) for i in range(SIZE)}
        for part in plan.slices:
            sequence = part.sequence
            tokens = [*sequence.tokens, *part.draft]
            for position in range(sequence.computed, part.end):
                self.slots[slot(sequence, position)] = content(sequence, tokens, position)
            known, accepted = len(sequence.tokens), 0
            sequence.prompt_scores += [None for p in part.wanted if p + 1 < known]
            if part.end >= known and not sequence.finish_reason:
                while part.draft[accepted : accepted + 1] == [token]:
                    accepted += 1
                sequence.tokens.extend([token] * (accepted + 1))
            self.scheduler.advance(sequence, part.count + accepted)
            if sequence.computed >= known and sequence.finish_reason:
                assert sequence.generated == sequence.job.max_tokens
                self.scheduler.remove(sequence)
                self.open.remove(sequence)

    @invariant()
    def blocks_are_accounted_for(self):
        scheduler = self.scheduler
        assert Counter([*scheduler.running, *scheduler.waiting]) == Counter(self.open)
        assert not any(sequence.blocks for sequence in scheduler.waiting)
        held = {block for sequence in scheduler.running for block in sequence.blocks}
        assert len(held) + self.pool.free == BLOCKS

    @invariant()
    def each_sequence_reads_its_own_history(self):
        for sequence in self.scheduler.running:
            for position in range(sequence.computed):
                wanted = content(sequence, sequence.tokens, position)
                assert self.slots[slot(sequence, position)] == wanted

    def teardown(self):
        """Every request ends, even while short ones keep coming."""
        if not hasattr(self, "open"):
            return
        old = set(self.open)
        for _ in range(50 * len(old) * 3):
            if old.isdisjoint(self.open):
                break
            if len(self.scheduler.waiting) <= len(old):
                self.add(STEMS[2], 2, 3, None, None, 1)
            self.step(0)
        assert old.isdisjoint(self.open)
        while self.open:
            self.cancel(0)
        assert sorted(self.pool.allocate() for _ in range(BLOCKS)) == list(range(BLOCKS))


def slot(sequence, position):
    return sequence.blocks[position // SIZE], position % SIZE


def content(sequence, tokens, position):
    """Keys and values depend on all the tokens so far. They must not cross salts either."""
    return sequence.job.cache_salt, tuple(tokens[: position + 1])


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=80, stateful_step_count=25)
