"""The server's record of open jobs, from which any of them can be resumed in any engine."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from treadle.engine.child import Death
from treadle.engine.messages import Job, Update

# A job is given up after it alone was at work in two crashes, or in four kills, which may have
# come from outside.
_CRASH_BLAME, _KILL_BLAME, _MOST_BLAME = 2, 1, 4
# After so many crashes it never shares a batch again, and new tokens no longer clear it.
_MOST_SHARED_CRASHES = 3


class Submission(asyncio.Queue[Update]):
    """The updates of one request's jobs."""

    def __init__(self, on_empty: Callable[["Submission"], None]) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.is_paused = False
        self._on_empty = on_empty

    @property
    def blame(self) -> int:
        return max(entry.blame for entry in self.entries)

    def get_nowait(self) -> Update:
        update = super().get_nowait()
        if self.is_paused and self.empty():
            self._on_empty(self)
        return update


@dataclass(eq=False)
class Entry:
    job: Job
    submission: Submission
    generated: list[int] = field(default_factory=list)
    # Its id in the engine, while it is there. Each stay has a new one, so that an update which was
    # on its way when the job was taken out cannot be counted twice.
    ticket: int | None = None
    engine: str = "0"  # the label of the last that it was sent to
    crashes: int = 0
    blame: int = 0
    alone_until: int = 0

    @property
    def is_isolated(self) -> bool:
        return self.crashes >= _MOST_SHARED_CRASHES

    def resumed(self, ticket: int) -> Job:
        alone_until = self.job.max_tokens + 1 if self.is_isolated else self.alone_until
        return replace(self.job, id=ticket, generated=self.generated, alone_until=alone_until)

    def record(self, update: Update) -> None:
        self.generated += update.tokens
        if not self.is_isolated:
            self.blame = self.alone_until = 0


def find_culprit(suspects: Iterable[Entry], death: Death) -> Entry | None:
    """Those at work in a death run alone until their next token, which shows whose fault it is."""
    culprit = None
    for entry in suspects:
        is_stuck = entry.alone_until > len(entry.generated)
        if len(death.job_ids) == 1 and (is_stuck or (entry.is_isolated and not death.was_killed)):
            entry.blame += _KILL_BLAME if death.was_killed else _CRASH_BLAME
            culprit = entry if entry.blame >= _MOST_BLAME else None
        entry.crashes += not death.was_killed
        entry.alone_until = len(entry.generated) + 1
    return culprit
