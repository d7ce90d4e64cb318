"""The server's record of open jobs, from which any of them can be resumed in any engine."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from treadle.messages import Job, Update
from treadle.workers.child import Death

# A job is given up after it alone was at work in two crashes, or in four kills, which may have
# come from outside.
_CRASH_BLAME, _KILL_BLAME, _MOST_BLAME = 2, 1, 4
# After so many crashes it never shares a batch again, and new tokens no longer clear it.
_MOST_SHARED_CRASHES = 3


class Submission(asyncio.Queue[Update]):
    """The updates of one request's jobs."""

    def __init__(self, on_empty: Callable[["Submission"], None]) -> None:
        super().__init__()
        self.open_jobs: list[OpenJob] = []
        self.is_paused = False
        self._on_empty = on_empty

    @property
    def blame(self) -> int:
        return max(open_job.blame for open_job in self.open_jobs)

    def get_nowait(self) -> Update:
        update = super().get_nowait()
        if self.is_paused and self.empty():
            self._on_empty(self)
        return update


@dataclass(eq=False)
class OpenJob:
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


def find_culprit(suspects: Iterable[OpenJob], death: Death) -> OpenJob | None:
    """Those at work in a death run alone until their next token, which shows whose fault it is."""
    culprit = None
    for open_job in suspects:
        is_stuck = open_job.alone_until > len(open_job.generated)
        if len(death.job_ids) == 1 and (
            is_stuck or (open_job.is_isolated and not death.was_killed)
        ):
            open_job.blame += _KILL_BLAME if death.was_killed else _CRASH_BLAME
            culprit = open_job if open_job.blame >= _MOST_BLAME else None
        open_job.crashes += not death.was_killed
        open_job.alone_until = len(open_job.generated) + 1
    return culprit
