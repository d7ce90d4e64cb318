"""Builds one reply's text from its tokens. A whole reply is its streamed pieces, joined."""

import codecs
from bisect import bisect_left
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle.completion import ToolCall
from treadle.errors import InvalidRequestError, TreadleError
from treadle.messages import FinishReason, Job, Score, Update
from treadle.text.markup.formats import MARKER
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
    # Those that spell a chat's text. Where it can hold no thought and no call, that is all of them.
    content_tokens: list[Token] = field(default_factory=list)

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def calls(self) -> list[ToolCall]:
        """Of a whole reply."""
        calls: list[tuple[Part, list[str]]] = []
        for part in self.parts:
            if part.kind == "call":
                calls.append((part, []))
            elif part.kind == "arguments":
                calls[-1][1].append(part.text)
        return [ToolCall(id=c.call_id, name=c.text, arguments="".join(a)) for c, a in calls]

    def extend(self, piece: "Piece") -> None:
        self.text += piece.text
        self.parts += piece.parts
        self.tokens += piece.tokens
        self.content_tokens += piece.content_tokens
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


class Stops:
    """Ends a text at a stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Iterable[str], keeps_stop: bool) -> None:
        self.found: str | None = None
        self._stops = sorted(stops)
        self._keeps_stop = keeps_stop
        self._held = ""

    def add(self, new: str, may_stop: bool) -> str:
        """The text that is now settled."""
        if not self._stops:
            return new
        text, held = self._held + new, len(self._held)
        if may_stop:
            # What is held may contain a stop string that came too early to count.
            found = ((text.find(stop, max(0, held - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [match for match in found if match[0] >= 0]:
                (start, self.found), self._held = min(matches), ""
                return text[:start] + (self.found if self._keeps_stop else "")
        safe = _start_of_possible_stop(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


class Reply:
    def __init__(
        self,
        job: Job,
        detokenizer: Detokenizer,
        stops: Sequence[str] = (),
        keeps_stop: bool = False,
        parser: Parser | None = None,
        stop_tokens: Mapping[int, str | int] | None = None,
    ) -> None:
        """`stop_tokens` has the end tokens that the request named, each with its stop_reason."""
        self.job = job
        self.is_chat = parser is not None
        self.generated = 0
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._detokenizer = detokenizer
        self._ends = () if keeps_stop else job.end_tokens
        self._stop_tokens = stop_tokens or {}
        self._parser = parser
        # Stop strings apply to the answer, so they are looked for after the parser. One that names
        # a marker would never be seen there.
        markers = parser.markup.markers if parser else set()
        early = {stop for stop in stops if not markers or markers & {*MARKER.findall(stop)}}
        self._early_stops = Stops(early, keeps_stop)
        self._answer = _Answer(Stops(set(stops) - early, keeps_stop)) if markers else None
        self._length = 0
        self._last_token = -1

    def add(self, update: Update) -> Piece:
        """The new part of the reply. Once that has a finish_reason, cancel the job."""
        if update.error:
            raise (InvalidRequestError if update.is_invalid else TreadleError)(update.error)
        if not self.generated:
            self.cached_tokens = update.cached_tokens
        piece, parser = Piece(prompt_scores=update.prompt_scores), self._parser
        for index, token_id in enumerate(update.tokens):
            self.generated += 1
            self._last_token = token_id
            token = Token(token_id, self._length, update.scores[index] if update.scores else None)
            piece.tokens.append(token)
            was_thinking = parser is not None and parser.is_thinking
            text = "" if token_id in self._ends else self._detokenizer.add(token_id)
            if self._answer:
                self._answer.expect(token, len(text))
            else:
                piece.content_tokens.append(token)
            self._take(text, piece)
            if was_thinking or (parser and parser.is_thinking):
                token.is_reasoning = True
                self.reasoning_tokens += 1
            if self._found_stop:
                break
        if update.finish_reason or self._found_stop:
            self._finish(update.finish_reason, piece)
        return piece

    @property
    def _found_stop(self) -> str | None:
        return (self._answer.stops.found if self._answer else None) or self._early_stops.found

    @property
    def _may_stop(self) -> bool:
        return self.generated > self.job.min_tokens

    def _finish(self, reason: FinishReason | None, piece: Piece) -> None:
        if not self._found_stop:
            self._take(self._detokenizer.finish(), piece)
            self._give(self._early_stops.finish(), piece)
        if self._parser:
            is_cut_short = reason == "length" or bool(self._found_stop)
            self._pass_on(self._parser.feed("", is_last=True, is_cut_short=is_cut_short), piece)
        if self._answer:
            self._answer.finish(piece)
        self.finish_reason = piece.finish_reason = "stop" if self._found_stop else reason
        named = self._stop_tokens.get(self._last_token) if reason == "stop" else None
        self.stop_reason = piece.stop_reason = self._found_stop or named

    def _take(self, new: str, piece: Piece) -> None:
        self._length += len(new)
        self._give(self._early_stops.add(new, self._may_stop), piece)

    def _give(self, text: str, piece: Piece) -> None:
        piece.text += text
        if self._parser and text:
            self._pass_on(self._parser.feed(text), piece)

    def _pass_on(self, parts: list[Part], piece: Piece) -> None:
        if self._answer:
            self._answer.add(parts, piece, self._may_stop)
        else:
            piece.parts += parts


class _Answer:
    """Applies stop strings to a chat's text and arguments, and finds the tokens of its text."""

    def __init__(self, stops: Stops) -> None:
        self.stops = stops
        self._held: deque[Part] = deque()  # all of one kind
        self._tokens: deque[tuple[Token, int]] = deque()  # each with the offset of its end

    def expect(self, token: Token, length: int) -> None:
        # A token that adds nothing may be the first byte of the next character.
        self._tokens.append((token, token.offset + max(1, length)))

    def add(self, parts: list[Part], piece: Piece, may_stop: bool) -> None:
        for part in parts:
            if self.stops.found:
                return
            if self._held and self._held[0].kind != part.kind:
                self.finish(piece)
            if part.kind in ("reasoning", "call"):
                piece.parts.append(part)
            else:
                self._held.append(part)
                self._release(len(self.stops.add(part.text, may_stop)), piece)

    def finish(self, piece: Piece) -> None:
        self._release(len(self.stops.finish()), piece)

    def _release(self, length: int, piece: Piece) -> None:
        while length:
            part = self._held.popleft()
            if rest := part.text[length:]:
                self._held.appendleft(Part(part.kind, rest, offset=part.offset + length))
                part.text = part.text[:length]
            length -= len(part.text)
            piece.parts.append(part)
            while part.kind == "text" and self._tokens:
                if self._tokens[0][0].offset >= part.offset + len(part.text):
                    break
                token, end = self._tokens.popleft()
                piece.content_tokens += [token] if end > part.offset else []


def _start_of_possible_stop(text: str, sorted_stops: Sequence[str]) -> int:
    for start in range(len(text)):
        tail = text[start:]
        nearest = bisect_left(sorted_stops, tail + "\0")  # the first after the tail itself
        if nearest < len(sorted_stops) and sorted_stops[nearest].startswith(tail):
            return start
    return len(text)
