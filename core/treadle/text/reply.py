"""Builds one reply's text from its tokens. A whole reply is its streamed pieces, joined."""

import codecs
from bisect import bisect_left
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from treadle.errors import InvalidRequestError, TreadleError
from treadle.messages import FinishReason, Job, Score, Update
from treadle.text.markup.parser import Parser, Part
from treadle.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Token:
    id: int
    offset: int  # in characters, from the start of its text
    score: Score | None
    is_reasoning: bool = False


@dataclass(slots=True)
class Piece:
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    parts: list[Part] = field(default_factory=list)  # a chat's text, taken apart
    stop_reason: str | int | None = None  # the request's stop string or token that ended it

    @property
    def content_tokens(self) -> list[Token]:
        return [token for token in self.tokens if not token.is_reasoning]

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def extend(self, piece: "Piece") -> None:
        self.text += piece.text
        self.parts += piece.parts
        self.tokens += piece.tokens
        self.prompt_scores += piece.prompt_scores
        self.finish_reason = piece.finish_reason
        self.stop_reason = piece.stop_reason


class Detokenizer:
    """Gives each character once all its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool, shown: Container[int] = ()) -> None:
        """Special tokens add no text, unless they are in `shown`."""
        self._shown = shown
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip_space = starts_text and tokenizer.strips_first_space

    def add(self, token: int) -> str:
        is_hidden = self._tokenizer.is_special(token) and token not in self._shown
        data = b"" if is_hidden else self._tokenizer.token_bytes(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class Reply:
    def __init__(
        self,
        job: Job,
        detokenizer: Detokenizer,
        stops: Sequence[str] = (),
        keeps_stop: bool = False,
        parser: Parser | None = None,
    ) -> None:
        self.job = job
        self.is_chat = parser is not None
        self.generated = 0
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | None = None  # the stop string that ended it
        self._detokenizer = detokenizer
        self._ends = () if keeps_stop else job.end_tokens
        self._stops = sorted(stops)
        self._keeps_stop = keeps_stop
        self._parser = parser
        self._length = 0
        self._held = ""  # text that may turn out to begin a stop string

    def add(self, update: Update) -> Piece:
        """The new part of the reply. Once that has a finish_reason, cancel the job."""
        if update.error:
            raise (InvalidRequestError if update.is_invalid else TreadleError)(update.error)
        if not self.generated:
            self.cached_tokens = update.cached_tokens
        piece, parser = Piece(prompt_scores=update.prompt_scores), self._parser
        for index, token_id in enumerate(update.tokens):
            self.generated += 1
            token = Token(token_id, self._length, update.scores[index] if update.scores else None)
            piece.tokens.append(token)
            was_thinking = parser is not None and parser.is_thinking
            if token_id not in self._ends:
                self._take(self._detokenizer.add(token_id), piece)
            if was_thinking or (parser and parser.is_thinking):
                token.is_reasoning = True
                self.reasoning_tokens += 1
            if piece.finish_reason:
                break
        if update.finish_reason and not piece.finish_reason:
            self._take(self._detokenizer.finish(), piece)
            self._give(self._held, piece)
            piece.finish_reason = piece.finish_reason or update.finish_reason
        if piece.finish_reason and parser:
            piece.parts += parser.feed("", is_last=True)
        self.finish_reason, piece.stop_reason = piece.finish_reason, self.stop_reason
        return piece

    def _take(self, new: str, piece: Piece) -> None:
        self._length += len(new)
        if not self._stops:
            return self._give(new, piece)
        text, held = self._held + new, len(self._held)
        if self.generated > self.job.min_tokens:
            # What is held may contain a stop string that came too early to count.
            found = ((text.find(stop, max(0, held - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [match for match in found if match[0] >= 0]:
                start, stop = min(matches)
                piece.finish_reason, self.stop_reason, self._held = "stop", stop, ""
                return self._give(text[:start] + (stop if self._keeps_stop else ""), piece)
        safe = _start_of_possible_stop(text, self._stops)
        self._held = text[safe:]
        return self._give(text[:safe], piece)

    def _give(self, text: str, piece: Piece) -> None:
        piece.text += text
        if self._parser and text:
            piece.parts += self._parser.feed(text)


def _start_of_possible_stop(text: str, sorted_stops: Sequence[str]) -> int:
    for start in range(len(text)):
        tail = text[start:]
        nearest = bisect_left(sorted_stops, tail + "\0")  # the first after the tail itself
        if nearest < len(sorted_stops) and sorted_stops[nearest].startswith(tail):
            return start
    return len(text)
