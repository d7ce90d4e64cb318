"""Runs jobs on an engine, and adds up where the time of its steps goes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from treadle.backend import Batch, OpProfile, Profiler
from treadle.config import EngineConfig
from treadle.engine.engine import Engine
from treadle.engine.model import Model
from treadle.errors import TreadleError
from treadle.messages import Job

BETWEEN_STEPS = "(scheduling and sampling)"


@dataclass
class Phase:
    """Its ops are sums over all the steps, and over the layers that give an op the same name."""

    steps: int = 0
    tokens: int = 0
    ops: dict[str, OpProfile] = field(default_factory=dict)

    def add(self, op: OpProfile) -> None:
        self.ops[op.name] = total(op.name, [op, self.ops.get(op.name, OpProfile(name=op.name))])


def total(name: str, ops: Sequence[OpProfile]) -> OpProfile:
    return OpProfile(
        name=name,
        seconds=sum(op.seconds for op in ops),
        bytes=sum(op.bytes for op in ops),
        products=sum(op.products for op in ops),
        fork_joins=sum(op.fork_joins for op in ops),
        tasks=sum(op.tasks for op in ops),
    )


class ProfiledEngine:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        if model.kernels.profiler is None or model.interpreted_because:
            why = model.interpreted_because or "it has no profiler"
            raise TreadleError(
                f"The {model.backend} backend cannot time this model's ops, since {why}. "
                "Leave out --profile, or give --backend cpu_native."
            )
        self.profiler: Profiler = model.kernels.profiler
        self._step = model.step
        self._ran: list[tuple[Batch, Sequence[OpProfile], float]] = []
        self._engine = Engine(replace(model, step=self._profiled_step), config)

    def run(self, jobs: Sequence[Job]) -> dict[str, Phase]:
        """By phase. A step is decode if it has one token for each sequence, and else prefill."""
        for job in jobs:
            self._engine.add(job)
        turns = []
        while self._engine.is_busy:
            self._ran, start = [], time.perf_counter()
            for update in self._engine.step():
                if update.error:
                    raise TreadleError(update.error)
            turns += [(*ran, time.perf_counter() - start) for ran in self._ran]
        # Only now, or the threads would fall asleep between steps.
        phases: dict[str, Phase] = {}
        for batch, ops, step_seconds, turn_seconds in turns:
            is_decode = len(batch.tokens) == len(batch.starts) - 1
            phase = phases.setdefault("decode" if is_decode else "prefill", Phase())
            phase.steps += 1
            phase.tokens += len(batch.tokens)
            for op in (*ops, OpProfile(name=BETWEEN_STEPS, seconds=turn_seconds - step_seconds)):
                phase.add(op)
        return phases

    def _profiled_step(self, batch: Batch) -> Tensor:
        start = time.perf_counter()
        logits, ops = self.profiler.run(self._step, batch)
        self._ran.append((batch, ops, time.perf_counter() - start))
        return logits
