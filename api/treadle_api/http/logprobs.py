"""Logprobs: how many a request may ask for, how many may be held, and how they are written."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle import InvalidRequestError
from treadle.messages import Job, Score
from treadle.text.reply import Piece, Reply, Token
from treadle.text.tokenizer import Tokenizer
from treadle_api.http.errors import StatusError
from treadle_api.http.fields import Json

# Each takes about 300 bytes until its reply is sent. 128k tokens fit, with 20 alternatives.
MAX_HELD = 3_000_000


def check_alternatives(field: str, count: int | None, most: int) -> None:
    if count and count > most:
        raise InvalidRequestError(
            f"{field} is {count}, and this server gives up to {most}. "
            "Lower it, or raise --max-logprobs.",
            field,
        )


def count_held(tokens: int, alternatives: int | None) -> int:
    """A token's own logprob counts twice, for the token that is held with it."""
    return 0 if alternatives is None else tokens * (alternatives + 2)


def held_for_prompts(jobs: Iterable[Job]) -> int:
    return sum(count_held(len(job.prompt), job.prompt_logprobs) for job in jobs)


def check_held(count: int) -> None:
    if count > MAX_HELD:
        raise InvalidRequestError(
            f"logprobs for this request come to over {MAX_HELD} numbers. "
            "Ask for fewer alternatives, prompts or choices at once.",
            "logprobs",
        )


class HeldLogprobs:
    """Bounds the memory that the logprobs of all open requests take."""

    def __init__(self) -> None:
        self._total = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes more of it, which is all given back on leaving."""
        own = 0

        def take(count: int) -> None:
            nonlocal own
            check_held(own + count)
            if self._total + count > MAX_HELD:
                message = "Too many logprobs are being computed at once. Try again later."
                raise StatusError(429, message, "too_many_logprobs")
            own += count
            self._total += count

        try:
            yield take
        finally:
            self._total -= own


@dataclass(frozen=True)
class Scores:
    """Writes logprobs."""

    tokenizer: Tokenizer
    as_ids: bool = False

    def name(self, token: int) -> str:
        return f"token_id:{token}" if self.as_ids else self.tokenizer.token_text(token)

    def entries(self, tokens: Iterable[Token]) -> list[Json]:
        """As in a chat."""
        return [
            self._entry(token.id, token.score.logprob)
            | {"top_logprobs": [self._entry(*candidate) for candidate in token.score.top]}
            for token in tokens
            if token.score
        ]

    def top(self, token: int, score: Score, count: int) -> dict[str, float]:
        """As in a completion, where the chosen token is always among them."""
        top: dict[str, float] = {}
        for candidate, logprob in (*score.top[:count], (token, score.logprob)):
            top.setdefault(self.name(candidate), logprob)
        return top

    def of_prompt(self, reply: Reply, whole: Piece, count: int) -> list[Json | None]:
        """As vLLM's prompt_logprobs. A token that is not among the likeliest has no rank."""
        rows: list[Json | None] = [None]
        for token, score in zip(reply.job.prompt[1:], whole.prompt_scores, strict=True):
            ranked = [(None, (token, score.logprob)), *enumerate(score.top[:count], start=1)]
            rows.append(
                {
                    str(id): {"logprob": logprob, "rank": rank, "decoded_token": self.name(id)}
                    for rank, (id, logprob) in ranked
                }
            )
        return rows

    def _entry(self, token: int, logprob: float) -> Json:
        data = self.tokenizer.token_bytes(token)
        return {"token": self.name(token), "logprob": logprob, "bytes": list(data)}
