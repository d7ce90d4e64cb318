"""From a step's logits to tokens and their scores.

The arithmetic here is NumPy's: torch would wake threads that go on spinning on the kernels' cores.
"""

import hashlib
import struct
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backend import Draws, Sampler
from treadle.engine.batching import to_tensor
from treadle.engine.scheduler import Slice
from treadle.engine.sequence import Sequence
from treadle.engine.steering import is_steered, steer
from treadle.errors import InvalidRequestError, TreadleError
from treadle.messages import Job, Score, Update

Row = NDArray[np.float32]
# JSON has no infinity. OpenAI reports an impossible token with this figure too.
_LEAST_LOGPROB = -9999.0
_RUN = 64
NOT_FINITE = (
    "The model gave non-finite logits for this request. "
    "If that recurs, try --kv-cache-dtype bfloat16, which has a wider range."
)
_CORNERED = "allowed_token_ids and bad_words leave no token that may come next. Allow more."


@dataclass(slots=True)
class Draw:
    token: int  # -1 if the logits were not finite
    row: Row  # the logits after bias and penalties, valid until the next step
    raw: Row | None  # the model's own, if they are to be scored
    is_final: bool  # or a grammar has yet to be applied to the row
    is_cornered: bool  # the job's own bans leave no token


def draw_tokens(slices: list[Slice], logits: Tensor, sampler: Sampler) -> list[list[Draw]]:
    """For each wanted position of each slice, a draw. Those after a draft ignore grammars."""
    wanted = [(part, position) for part in slices for position in part.wanted]
    if not wanted:
        return [[] for _ in slices]
    rows = logits.numpy()
    raw_rows: list[Row | None] = []
    finals: list[bool] = []
    cornered: list[bool] = []
    columns: list[tuple[Job, int, float]] = []
    for row, (part, position) in zip(rows, wanted, strict=True):
        job = part.sequence.job
        in_prompt = position + 1 < len(job.prompt)
        is_cornered = False
        if in_prompt:
            raw_rows.append(row)
        else:
            raw_rows.append(None if job.logprobs is None else row.copy())
            _adjust(row, part, position)
            is_cornered = is_steered(job) and not _steer(row, part, position)
        # A token that will not be used only shows that the logits are finite. Greedy is quickest.
        is_used = not in_prompt and (job.grammar is None or _mask(row, part.sequence, position))
        finals.append(is_used)
        cornered.append(is_cornered)
        columns.append((job, position, job.temperature if is_used else 0))

    draws = map(Draw, sampler(logits, _draws(columns)).tolist(), rows, raw_rows, finals, cornered)
    return [[next(draws) for _ in part.wanted] for part in slices]


def draw_masked(row: Row, job: Job, position: int, sampler: Sampler) -> int:
    """From a row in which a grammar has left only the tokens that it allows."""
    draws = _draws([(job, position, job.temperature)])
    return int(sampler(torch.from_numpy(row[None]), draws).item())


def draw_guesses(logits: Tensor, places: list[tuple[Job, int]], sampler: Sampler) -> list[int]:
    """With each job's own random number for that position, so that guesses agree when sampled."""
    draws = _draws([(job, position, job.temperature) for job, position in places])
    return sampler(logits, draws).tolist()


def uniform(seed: int, position: int) -> float:
    """A draw depends on nothing else, so batching, pre-emption and drafts cannot change it."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _mask(row: Row, sequence: Sequence, position: int) -> bool:
    """Applies the grammar now if it can, so that the row is drawn from along with the batch."""
    if position + 1 != len(sequence.tokens):
        return False
    with suppress(TreadleError):  # it recurs when the draw is taken, and fails that job alone
        biases = sequence.grammar_biases(len(row))
        if biases is not None and not (is_steered(sequence.job) and _is_empty(row + biases)):
            row += biases
            return True
    return False


def _draws(rows: list[tuple[Job, int, float]]) -> Draws:
    return Draws(
        temperature=to_tensor([temperature for _, _, temperature in rows], np.float32),
        top_k=to_tensor([job.top_k for job, _, _ in rows]),
        top_p=to_tensor([job.top_p for job, _, _ in rows], np.float32),
        min_p=to_tensor([job.min_p for job, _, _ in rows], np.float32),
        uniform=to_tensor([uniform(job.seed, at) for job, at, _ in rows], np.float64),
    )


def _adjust(row: Row, part: Slice, position: int) -> None:
    """Applies bias, penalties and min_tokens, as if the draft up to `position` were accepted."""
    job, known = part.sequence.job, part.sequence.tokens
    if job.logit_bias:
        row[list(job.logit_bias)] += np.array(list(job.logit_bias.values()), np.float32)
    if job.repetition_penalty != 1 or job.frequency_penalty or job.presence_penalty:
        seen = np.append(known, np.array(part.draft[: position + 1 - len(known)], np.int32))
        values = row[seen]
        factor = np.float32(job.repetition_penalty)
        row[seen] = np.where(values > 0, values / factor, values * factor)
        if job.frequency_penalty or job.presence_penalty:
            generated, counts = np.unique(seen[len(job.prompt) :], return_counts=True)
            row[generated] -= job.presence_penalty + job.frequency_penalty * counts
    if position + 1 - len(job.prompt) < job.min_tokens and job.grammar is None:
        row[job.end_tokens] = -np.inf


def _steer(row: Row, part: Slice, position: int) -> bool:
    """Whether any token is left. If none is, the row stays as it was, so that the batch goes on."""
    job, known = part.sequence.job, part.sequence.tokens
    generated = known[len(job.prompt) :]
    generated.extend(part.draft[: position + 1 - len(known)])
    steered = row.copy()
    steer(steered, job, generated)
    if _is_empty(steered):
        return False
    if np.isfinite(row.max()):  # or a ban could hide a fault in the model
        row[:] = steered
    return True


def _is_empty(row: Row) -> bool:
    return bool(row.max() == -np.inf)


def score(logits: Row, token: int, count: int) -> Score:
    top = float(logits.max())
    normalizer = top + float(np.log(np.exp(logits - np.float32(top)).sum()))

    def logprob(index: int) -> float:
        return max(_LEAST_LOGPROB, float(logits[index]) - normalizer)

    return Score(logprob(token), [(index, logprob(index)) for index in _largest(logits, count)])


def _largest(logits: Row, count: int) -> list[int]:
    if count == 0:
        return []
    # Each of `count` disjoint sets has a maximum, so the largest all reach the least of these.
    maxima = logits[: len(logits) // _RUN * _RUN].reshape(_RUN, -1).max(axis=0)
    floor = np.partition(maxima, -count)[-count] if count <= len(maxima) else -np.inf
    candidates = np.flatnonzero(logits >= floor)
    order = np.argsort(-logits[candidates], kind="stable")
    return [int(index) for index in candidates[order[:count]]]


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
    if draw.is_cornered:
        raise InvalidRequestError(_CORNERED)
    if draw.is_final:
        return draw.token
    if (biases := sequence.grammar_biases(len(draw.row))) is None:
        return None
    biases += draw.row
    if is_steered(sequence.job) and _is_empty(biases):
        raise InvalidRequestError(_CORNERED)
    if (token := draw_masked(biases, sequence.job, position, sampler)) < 0:
        raise TreadleError(NOT_FINITE)
    return token
