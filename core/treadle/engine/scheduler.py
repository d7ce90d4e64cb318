"""Decides which tokens each step computes. It knows counts and blocks, and no tensors."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from treadle.engine.cache.blocks import BlockPool
from treadle.engine.sequence import Sequence
from treadle.engine.speculation import MOST_ROWS
from treadle.messages import Stats

# Each scored prompt token needs a whole row of logits.
_MOST_SCORED_TOKENS = 64
_SECONDS_WITH_STREAMS = 0.25
# With nobody streaming, this bounds how long a new request or a cancellation goes unnoticed.
_SECONDS_ALONE = 2.0
# Smaller steps are bound by memory: they take little less time, and say nothing of a token's cost.
_FEWEST_TOKENS = 16
_TILE = 8


@dataclass(slots=True)
class Slice:
    """A sequence's part in a step: its next `count` tokens, then guesses at those to follow."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.sequence.computed + self.count + len(self.draft)

    @property
    def wanted(self) -> range:
        """The positions whose logits are needed."""
        return range(max(self.sequence.computed, self.sequence.first_wanted), self.end)


@dataclass(slots=True)
class Plan:
    # For whom, and from which block to which. They are made in order, before the step.
    copies: list[tuple[Sequence, int, int]] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_sequences: int,
        budget: Callable[[int], int],
        speculate: bool,
        cache_prefixes: bool = True,
    ) -> None:
        """`budget` gives a step's tokens from the number of sequences that are decoding."""
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._max_sequences = max_sequences
        self._budget = budget
        self._speculate = speculate
        self._cache_prefixes = cache_prefixes
        self.stats = Stats()

    def add(self, sequence: Sequence) -> None:
        if self._cache_prefixes:
            sequence.root = self.pool.root(sequence.job.cache_salt)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.prefixes, sequence.computed = [], [], 0

    def schedule(self) -> Plan:
        plan = Plan()
        self._make_room()
        self._admit(plan)
        plan.slices = [Slice(sequence, 1) for sequence in self.running if sequence.is_decoding]
        spare = self._budget(len(plan.slices)) - len(plan.slices)
        if reading := [sequence for sequence in self.running if not sequence.is_decoding]:
            plan.slices += _share_out(reading, spare)
        elif self._speculate:
            self._add_drafts(plan.slices, min(spare, MOST_ROWS - len(plan.slices)))
        return plan

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Record that this many more of its tokens are in the cache."""
        sequence.computed += tokens
        if not self._cache_prefixes:
            return
        size, prefixes = self.pool.block_size, sequence.prefixes
        for index in range(len(prefixes), sequence.computed // size):
            parent = prefixes[-1] if prefixes else sequence.root
            content = sequence.tokens[index * size : (index + 1) * size]
            prefixes.append(self.pool.remember(parent, content, sequence.blocks[index]))

    def _make_room(self) -> None:
        """Gives each running sequence a slot for its new token, pre-empting the youngest."""
        for sequence in list(self.running):
            while sequence.blocks and not self._grow(sequence, len(sequence.tokens)):
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                self.stats.preemptions += 1

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        needed = self.pool.blocks_for(tokens) - len(sequence.blocks)
        if needed > self.pool.free:
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(needed)]
        return True

    def _admit(self, plan: Plan) -> None:
        pool, size = self.pool, self.pool.block_size
        deferred = []
        while self.waiting and len(self.running) < self._max_sequences:
            sequence = self.waiting[0]
            reusable = sequence.tokens[: sequence.first_wanted]
            prefixes = pool.match(sequence.root, reusable)
            cached = len(prefixes) * size
            if cached + size <= len(reusable) and self._is_being_read(sequence, cached + size):
                deferred.append(self.waiting.popleft())
                continue
            held_by_others = sum(not pool.is_idle(prefix.block) for prefix in prefixes)
            if pool.blocks_for(len(sequence.tokens)) - held_by_others > pool.free:
                break  # nobody overtakes, so a long prompt cannot starve
            parent = prefixes[-1] if prefixes else sequence.root
            source, copied = pool.match_part(parent, reusable[cached : cached + size])
            sequence.prefixes, sequence.blocks = prefixes, [prefix.block for prefix in prefixes]
            for block in sequence.blocks:
                pool.share(block)
            self._grow(sequence, len(sequence.tokens))
            if copied:
                plan.copies.append((sequence, source, sequence.blocks[len(prefixes)]))
            sequence.computed = cached + copied
            if not sequence.scheduled_at and not sequence.generated:
                self._record_start(sequence)
            self.running.append(self.waiting.popleft())
        self.waiting.extendleft(reversed(deferred))

    def _record_start(self, sequence: Sequence) -> None:
        sequence.scheduled_at, sequence.cached_tokens = time.monotonic(), sequence.computed
        if self._cache_prefixes:
            self.stats.prefix_queries += len(sequence.tokens)
            self.stats.prefix_hits += sequence.computed

    def _is_being_read(self, sequence: Sequence, tokens: int) -> bool:
        """Whether a running sequence is about to cache this one's first tokens."""
        return any(
            other.computed < tokens <= len(other.tokens)
            and other.root is sequence.root
            and other.tokens[:tokens] == sequence.tokens[:tokens]
            for other in self.running
        )

    def _add_drafts(self, slices: list[Slice], spare: int) -> None:
        for part in slices:
            sequence = part.sequence
            most = min(spare // len(slices), sequence.job.max_tokens - sequence.generated - 1)
            if most > 0:
                draft = sequence.drafter.propose(sequence.tokens, most)
                if self._grow(sequence, len(sequence.tokens) + len(draft)):
                    part.draft = draft


def _share_out(reading: list[Sequence], budget: int) -> list[Slice]:
    """Half goes to the oldest prompt and the rest to the shortest, so neither kind waits long."""
    counts = dict.fromkeys(reading, 0)
    turns = [(reading[0], (budget + 1) // 2)]
    turns += [(sequence, budget) for sequence in sorted(reading, key=lambda s: s.pending)]
    for sequence, most in turns:
        end = min(len(sequence.tokens), sequence.first_wanted + _MOST_SCORED_TOKENS)
        extra = min(most, budget, end - sequence.computed - counts[sequence])
        counts[sequence] += extra
        budget -= extra
    return [Slice(sequence, count) for sequence, count in counts.items() if count > 0]


class Pacer:
    def __init__(self, seconds_per_token: float) -> None:
        self._seconds_per_token = seconds_per_token

    def record(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_TOKENS:
            self._seconds_per_token += (seconds / tokens - self._seconds_per_token) / 2

    def budget(self, streams: int) -> int:
        """Tokens for the next step, one for each stream included."""
        seconds = _SECONDS_WITH_STREAMS if streams else _SECONDS_ALONE
        affordable = int(seconds / max(self._seconds_per_token, 1e-9))
        # However many streams there are, prompts get as much again, or they would starve.
        least = streams + max(_FEWEST_TOKENS, streams)
        return max(affordable // _TILE, -(-least // _TILE)) * _TILE
