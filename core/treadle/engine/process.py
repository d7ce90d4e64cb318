"""The server's handle on its engine, which it restarts for as long as that helps."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec.structs import astuple

from treadle.config import EngineConfig
from treadle.engine import wire
from treadle.engine.child import Child, Death
from treadle.engine.handle import Member, Outage
from treadle.engine.ledger import Entry, Submission, find_culprit
from treadle.engine.messages import Cancel, Description, Job, Limits, Stats, Update
from treadle.errors import TreadleError, describe

_log = logging.getLogger(__name__)
# With this many updates unread, a request's jobs leave the engine until it has caught up.
MOST_UNREAD = 2048
# Restarts are given up after 3 in a row that fail, or 12 that are killed, perhaps from outside.
_FAILURE_COST, _KILL_COST, _MOST_COST = 4, 1, 12
_PAUSE_SECONDS = 0.25  # for each unit of that cost
_SETTLED_SECONDS = 60


class EngineProcess:
    def __init__(self, stall_timeout: float = 120, child: type[Child] = Child) -> None:
        self.ready: asyncio.Future[Limits] = asyncio.get_running_loop().create_future()
        self.outage: Outage | None = Outage("loading", "The model is loading.")
        self.description: Description | None = None
        self._new_child = lambda: child(stall_timeout)
        self._child = self._new_child()
        self._entries: dict[int, Entry] = {}  # by job id, oldest first
        self._in_engine: dict[int, Entry] = {}  # by ticket
        self._tickets = itertools.count()
        self._tokenizer_json: Callable[[], str] | None = None
        self._has_vocabulary = False
        self._earlier, self._latest = Stats(), Stats()  # of dead engines, and of this one
        self._ready_at = 0.0

    @property
    def is_running(self) -> bool:
        return self.outage is None

    @property
    def members(self) -> Mapping[str, Member]:
        return {"0": self}

    @property
    def open_jobs(self) -> int:
        return len(self._entries)

    @property
    def stats(self) -> Stats:
        total = Stats(*map(sum, zip(astuple(self._earlier), astuple(self._latest), strict=True)))
        total.waiting += len(self._entries) - len(self._in_engine)
        return total

    def use_tokenizer(self, to_json: Callable[[], str]) -> None:
        """Grammars need it. `to_json` gives a tokenizer.json, when the first one comes."""
        self._tokenizer_json = to_json

    async def run(self, config: EngineConfig, folder: Path) -> None:
        """Runs until cancelled. Raises TreadleError if the start, or every restart, fails."""
        cost, stop = 0, "The engine has stopped."
        try:
            while True:
                death = await self._child.run(config, folder, self._receive)
                if not self.ready.done():
                    raise TreadleError(death.cause)
                cost += _KILL_COST if death.was_killed else _FAILURE_COST
                if self._did_work(death):
                    cost = 0
                if cost >= _MOST_COST:
                    stop = f"The engine has stopped, since restarts keep failing. {death.cause}"
                    raise TreadleError(stop)
                self._prepare_restart(death)
                # Open requests were checked against this context, whatever memory is free now.
                config = replace(config, max_model_len=self.ready.result().max_model_len)
                await asyncio.sleep(cost * _PAUSE_SECONDS)
        finally:
            self._lose_engine(Outage("stopped", stop))
            self._fail(self._entries.values(), stop)

    @contextmanager
    def submit(self, jobs: Sequence[Job]) -> Iterator[asyncio.Queue[Update]]:
        """The jobs' updates, through any restarts. Leaving the block cancels those still open."""
        submission = Submission(self._resume)
        submission.entries = [Entry(job, submission, list(job.generated)) for job in jobs]
        try:
            self._entries.update((entry.job.id, entry) for entry in submission.entries)
            if self.outage and self.outage.state == "stopped":
                self._fail(submission.entries, self.outage.message)
            self._send(submission.entries)
            yield submission
        finally:
            for job in jobs:
                self.cancel(job.id)
            submission.entries = []  # or the cycle would keep its prompts until a collection

    def cancel(self, job_id: int) -> None:
        if entry := self._entries.pop(job_id, None):
            self._withdraw(entry)

    def _send(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if self.outage or entry.submission.is_paused or entry.job.id not in self._entries:
                continue
            try:
                if entry.job.grammar is not None and self._tokenizer_json:
                    self._send_vocabulary(self._tokenizer_json)
                ticket = next(self._tickets)
                self._child.send(wire.Add(ticket, msgspec.msgpack.encode(entry.resumed(ticket))))
            except (ValueError, TypeError, OverflowError) as error:
                self._fail([entry], f"The request is malformed ({describe(error)}).")
            else:
                entry.ticket, self._in_engine[ticket] = ticket, entry

    def _send_vocabulary(self, to_json: Callable[[], str]) -> None:
        if not self._has_vocabulary:
            self._child.send(wire.Vocabulary(to_json()))
            self._has_vocabulary = True

    def _withdraw(self, entry: Entry) -> None:
        if entry.ticket is not None:
            del self._in_engine[entry.ticket]
            self._child.send(Cancel(entry.ticket))
            entry.ticket = None

    def _resume(self, submission: Submission) -> None:
        submission.is_paused = False
        self._send(submission.entries)

    def _fail(self, entries: Iterable[Entry], message: str) -> None:
        for entry in list(entries):
            if entry.job.id in self._entries:
                self.cancel(entry.job.id)
                entry.submission.put_nowait(Update(entry.job.id, error=message))

    def _receive(self, message: wire.Ready | wire.Report) -> None:
        if isinstance(message, wire.Report):
            self._latest = message.stats
            for update in message.updates:
                if entry := self._in_engine.get(update.id):
                    self._deliver(entry, update)
            return
        self.outage, self.description, self._ready_at = None, message.description, time.monotonic()
        if self.ready.done():
            _log.info("The engine has restarted, and resumes %d sequences", len(self._entries))
        else:
            self.ready.set_result(message.limits)
        # The likeliest culprit goes last: the others get on first, and a string of kills from
        # outside does not hit the same request each time.
        submissions = dict.fromkeys(entry.submission for entry in self._entries.values())
        for submission in sorted(submissions, key=lambda s: max(e.blame for e in s.entries)):
            self._send(submission.entries)

    def _deliver(self, entry: Entry, update: Update) -> None:
        if update.finish_reason or update.error:
            del self._in_engine[update.id], self._entries[entry.job.id]
            entry.ticket = None
        update.id, submission = entry.job.id, entry.submission
        entry.record(update)
        submission.put_nowait(update)
        if submission.qsize() >= MOST_UNREAD:
            submission.is_paused = True
            for each in submission.entries:
                self._withdraw(each)

    def _did_work(self, death: Death) -> bool:
        """If not, the restart failed. A death in a job's step is held against the job instead."""
        has_settled = time.monotonic() - self._ready_at > _SETTLED_SECONDS
        return self.is_running and bool(death.job_ids or self._latest.steps or has_settled)

    def _prepare_restart(self, death: Death) -> None:
        _log.error("Restarting the engine. %s", death.cause)
        suspects = [self._in_engine[i] for i in death.job_ids if i in self._in_engine]
        self._lose_engine(Outage("restarting", f"The engine is restarting. {death.cause}"))
        self._earlier.restarts += 1
        self._child, self._has_vocabulary = self._new_child(), False
        if culprit := find_culprit(suspects, death):
            _log.error("A request is failed, because the engine keeps dying in its steps")
            message = f"This request keeps stopping the engine, and was given up. {death.cause}"
            self._fail(culprit.submission.entries, message)

    def _lose_engine(self, outage: Outage) -> None:
        self.outage = outage
        self._earlier, self._latest = self.stats, Stats()
        self._earlier.running = self._earlier.waiting = self._earlier.blocks_used = 0
        for entry in self._in_engine.values():
            entry.ticket = None
        self._in_engine.clear()
