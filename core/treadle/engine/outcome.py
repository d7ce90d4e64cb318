"""Moves a sequence on by a step's draws."""

from treadle.backend import Sampler
from treadle.engine.messages import Update
from treadle.engine.sampling import Draw, draw_masked, score
from treadle.engine.scheduler import Slice
from treadle.engine.sequence import Sequence
from treadle.errors import TreadleError

NOT_FINITE = (
    "The model gave non-finite logits for this request. "
    "If that recurs, try --kv-cache-dtype bfloat16, which has a wider range."
)


def take_draws(part: Slice, draws: list[Draw], sampler: Sampler) -> Update:
    """Scores the prompt's tokens, then appends new ones for as long as the draft agrees."""
    sequence, job = part.sequence, part.sequence.job
    update = Update(job.id)
    for position, draw in zip(part.wanted, draws, strict=True):
        if position + 1 < len(job.prompt):
            if draw.raw is not None:
                count = job.prompt_logprobs or 0
                sequence.prompt_scores.append(score(draw.raw, job.prompt[position + 1], count))
            continue
        if sequence.finish_reason or update.tokens != part.draft[: len(update.tokens)]:
            break
        if (token := _choose(sequence, position, draw, sampler)) is None:
            sequence.is_complete = True
            break
        sequence.append(token)
        update.tokens.append(token)
        if draw.raw is not None:
            update.scores.append(score(draw.raw, token, job.logprobs or 0))
    return update


def _choose(sequence: Sequence, position: int, draw: Draw, sampler: Sampler) -> int | None:
    """A grammar sees only accepted tokens, one at a time, so a draft cannot change its masks."""
    if draw.is_final:
        return draw.token
    if (biases := sequence.grammar_biases(len(draw.row))) is None:
        return None
    biases += draw.row
    if (token := draw_masked(biases, sequence.job, position, sampler)) < 0:
        raise TreadleError(NOT_FINITE)
    return token
