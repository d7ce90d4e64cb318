"""Decides by measured time whether another guess from a model is worth what it costs."""

# Drafting may cost this share of the engine's time beyond what accepted guesses have saved.
_ALLOWANCE = 0.01
_FIRST_CREDIT, _MOST_CREDIT = 0.25, 5.0  # seconds
_MEMORY = 0.8  # the weight of the past in each average
# One more row hides partly in the time that a step waits for memory.
_ROW_SHARE = 0.5  # of a token's time in a prompt


class DraftBudget:
    def __init__(self, seconds_per_token: float) -> None:
        self._row_seconds = _ROW_SHARE * seconds_per_token
        self._step_seconds = self._guess_seconds = 0.0
        self._credit = _FIRST_CREDIT

    @property
    def has_credit(self) -> bool:
        return self._credit > 0

    def record_step(self, seconds: float, is_decode: bool, drafted: int) -> None:
        """A step of the served model, with this many guesses in it."""
        self._earn(_ALLOWANCE * seconds - drafted * self._row_seconds)
        if is_decode:
            plain = max(seconds - drafted * self._row_seconds, seconds / (1 + drafted))
            self._step_seconds = _averaged(self._step_seconds, plain)

    def record_guess(self, seconds: float, is_catching_up: bool) -> None:
        self._earn(-seconds)
        if not is_catching_up:
            self._guess_seconds = _averaged(self._guess_seconds, seconds)
        else:  # after a pause every try catches up, and one slow guess must not count for ever
            self._guess_seconds = min(self._guess_seconds, seconds)

    def record_accepted(self, tokens: int, streams: int) -> None:
        self._earn(tokens * self._step_seconds / streams)

    def is_worth_checking(self, chance: float, streams: int) -> bool:
        """For a guess that has been made, and would be accepted with this chance."""
        return chance * self._step_seconds / streams >= self._row_seconds

    def is_worth_guessing(self, chance: float, streams: int) -> bool:
        saving = chance * self._step_seconds - self._guess_seconds
        return saving / streams >= self._row_seconds

    def _earn(self, seconds: float) -> None:
        self._credit = min(_MOST_CREDIT, self._credit + seconds)


def _averaged(average: float, latest: float) -> float:
    return _MEMORY * average + (1 - _MEMORY) * latest if average else latest
