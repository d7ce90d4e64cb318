"""Builds one reply's text from its tokens. A whole reply is its streamed pieces, joined."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from treadle.engine.messages import FinishReason, Job, Score, Update
from treadle.errors import TreadleError
from treadle.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Token:
    id: int
    offset: int  # in characters, from the start of its text
    score: Score | None


@dataclass(slots=True)
class Piece:
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, piece: "Piece") -> None:
        self.text += piece.text
        self.tokens += piece.tokens
        self.prompt_scores += piece.prompt_scores
        self.finish_reason = piece.finish_reason


class Detokenizer:
    """Gives each character once all its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = starts_text and tokenizer.strips_first_space

    def add(self, token: int) -> str:
        data = b"" if self._tokenizer.is_special(token) else self._tokenizer.token_bytes(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class Reply:
    def __init__(
        self, job: Job, tokenizer: Tokenizer, stops: Sequence[str], starts_text: bool
    ) -> None:
        self.job = job
        self.generated = 0
        self.finish_reason: FinishReason | None = None
        self._detokenizer = Detokenizer(tokenizer, starts_text)
        self._stops = stops
        self._length = 0
        self._held = ""  # text that may turn out to begin a stop string

    def add(self, update: Update) -> Piece:
        """The new part of the reply. Once that has a finish_reason, cancel the job."""
        if update.error:
            raise TreadleError(update.error)
        piece = Piece(prompt_scores=update.prompt_scores)
        for index, token in enumerate(update.tokens):
            self.generated += 1
            score = update.scores[index] if update.scores else None
            piece.tokens.append(Token(token, self._length, score))
            if token not in self.job.end_tokens:
                self._take(self._detokenizer.add(token), piece)
            if piece.finish_reason:
                break
        if update.finish_reason and not piece.finish_reason:
            self._take(self._detokenizer.finish(), piece)
            piece.text += self._held
            piece.finish_reason = piece.finish_reason or update.finish_reason
        self.finish_reason = piece.finish_reason
        return piece

    def _take(self, new: str, piece: Piece) -> None:
        self._length += len(new)
        text = self._held + new
        if self.generated > self.job.min_tokens:
            # What is held may contain a stop string that came too early to count.
            found = (text.find(s, max(0, len(self._held) - len(s) + 1)) for s in self._stops)
            if starts := [start for start in found if start >= 0]:
                piece.text += text[: min(starts)]
                piece.finish_reason, self._held = "stop", ""
                return
        safe = _start_of_possible_stop(text, self._stops)
        piece.text += text[:safe]
        self._held = text[safe:]


def _start_of_possible_stop(text: str, stops: Iterable[str]) -> int:
    earliest = len(text)
    for stop in stops:
        starts = range(max(0, len(text) - len(stop) + 1), earliest)
        earliest = next((start for start in starts if stop.startswith(text[start:])), earliest)
    return earliest
