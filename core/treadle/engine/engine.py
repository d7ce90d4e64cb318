"""The engine: takes jobs, and with each step gives the tokens that they gained."""

import logging
import time

from treadle.config import EngineConfig
from treadle.engine.batching import make_batch
from treadle.engine.blocks import BlockPool
from treadle.engine.messages import Job, Update
from treadle.engine.model import Model
from treadle.engine.pacing import Pacer
from treadle.engine.sampling import Draw, draw_tokens
from treadle.engine.scheduler import Plan, Scheduler, Slice
from treadle.engine.sequence import Sequence
from treadle.engine.warm_up import warm_up
from treadle.errors import describe

_log = logging.getLogger(__name__)
_NOT_FINITE = (
    "The model gave non-finite logits for this request. "
    "If that recurs, try --kv-cache-dtype bfloat16, which has a wider range."
)


class Engine:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        self.model = model
        self._pacer = pacer = Pacer(warm_up(model))
        self._sequences: dict[int, Sequence] = {}
        most_tokens = config.max_num_batched_tokens
        self.scheduler = Scheduler(
            BlockPool(model.blocks, model.kernels.cache.block_size),
            max_sequences=min(config.max_num_seqs, most_tokens),
            budget=lambda streams: min(most_tokens, pacer.budget(streams)),
            # Elsewhere a draft in the batch could change the output.
            speculate=config.speculative_method == "ngram" and model.device.batch_invariant,
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._sequences)

    def add(self, job: Job) -> None:
        self._sequences[job.id] = sequence = Sequence(job)
        self.scheduler.add(sequence)

    def cancel(self, job_id: int) -> None:
        """Does nothing if the job has already ended."""
        if sequence := self._sequences.pop(job_id, None):
            self.scheduler.remove(sequence)

    def step(self) -> list[Update]:
        plan = self.scheduler.schedule()
        if not plan.slices:
            return []
        try:
            draws = self._run(plan)
        except Exception as error:
            message = f"A model step failed ({describe(error)})."
            _log.error("%s", message)
            # Not only those in the batch: one just admitted may be missing its copied block.
            updates = [Update(s.job.id, error=message) for s in self.scheduler.running]
        else:
            applied = map(self._apply, plan.slices, draws)
            updates = [update for update in applied if update]
        for update in updates:
            if update.finish_reason or update.error:
                self.cancel(update.id)
        return updates

    def _run(self, plan: Plan) -> list[list[Draw]]:
        model = self.model
        for source, target in plan.copies:
            model.kernels.cache.copy_block(model.cache, source, target)
        batch = make_batch(plan.slices, model.kernels.cache.block_size)
        start = time.perf_counter()
        logits = model.step(batch)
        self._pacer.record(batch.tokens.shape[0], time.perf_counter() - start)
        return draw_tokens(plan.slices, logits, model.kernels.sampler)

    def _apply(self, part: Slice, draws: list[Draw]) -> Update | None:
        sequence, job = part.sequence, part.sequence.job
        is_first, known = sequence.generated == 0, len(sequence.tokens)
        update = Update(job.id)
        for position, draw in zip(part.wanted, draws, strict=True):
            in_prompt = position + 1 < known
            refused = update.tokens != part.draft[: len(update.tokens)]
            if not in_prompt and (refused or sequence.finish_reason):
                break
            if draw.token < 0:
                return Update(job.id, error=_NOT_FINITE)
            scores = [draw.score] if draw.score else []
            if in_prompt:
                sequence.prompt_scores += scores
                continue
            sequence.tokens.append(draw.token)
            update.tokens.append(draw.token)
            update.scores += scores

        accepted = max(0, len(update.tokens) - 1)
        if part.draft:
            sequence.drafter.record(len(part.draft), accepted)
        self.scheduler.advance(sequence, part.count + accepted)
        if sequence.computed < known:
            return None
        update.prompt_scores = sequence.prompt_scores if is_first else []
        update.finish_reason = sequence.finish_reason
        return update
