"""Prompt lookup: guesses that text which has begun to repeat will go on repeating."""

from array import array

# Up to this many rows share one pass over the weights at little more than the cost of one.
MOST_ROWS = 8
_MATCH_LENGTHS = (16, 12, 8, 6, 5, 4, 3, 2)
_MOST_DOUBT = 6


class PromptLookup:
    """The longer the match, the longer the draft. Refusals raise the bar, and hits lower it."""

    def __init__(self) -> None:
        self._doubt = 0

    def propose(self, tokens: "array[int]", most: int) -> list[int]:
        text, size = tokens.tobytes(), tokens.itemsize
        found = None
        for length in reversed(_MATCH_LENGTHS):
            if length < 2 + self._doubt:
                continue
            if (end := _earlier_end(text, length * size, size)) is None:
                break
            found = length, end // size
        if found is None:
            return []
        length, source = found
        # A match that ends near the present is a loop, and the draft goes round it.
        period = len(tokens) - source
        return [tokens[source + i % period] for i in range(min(most, length - 1 - self._doubt))]

    def record(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._doubt = max(0, self._doubt - accepted)
        elif accepted == 0:
            self._doubt = min(_MOST_DOUBT, self._doubt + 1)


def _earlier_end(text: bytes, length: int, alignment: int) -> int | None:
    """Where the latest earlier copy of the last `length` bytes ends."""
    suffix, limit = text[-length:], len(text) - alignment
    while (start := text.rfind(suffix, 0, limit)) >= 0:
        if start % alignment == 0:
            return start + length
        limit = start + length - 1
    return None
