"""Sizes steps by measured time, so that reading a long prompt does not stall other streams."""

_SECONDS_WITH_STREAMS = 0.25
# With nobody streaming, this bounds how long a new request or a cancellation goes unnoticed.
_SECONDS_ALONE = 2.0
# Smaller steps are bound by memory: they take little less time, and say nothing of a token's cost.
_FEWEST_TOKENS = 16
_TILE = 8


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
