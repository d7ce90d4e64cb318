"""The server's handle on its engine process."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from treadle.config import EngineConfig
from treadle.engine import wire
from treadle.engine.messages import Cancel, Description, Job, Limits, Stats, Update
from treadle.errors import TreadleError


@dataclass(frozen=True)
class Outage:
    state: Literal["loading", "restarting", "stopped"]
    message: str


class EngineProcess:
    def __init__(self, stall_timeout: float = 120) -> None:
        self.description: Description | None = None
        self.stats = Stats()
        self._stall_timeout = stall_timeout
        self.ready: asyncio.Future[Limits] = asyncio.get_running_loop().create_future()
        self._writer: asyncio.StreamWriter | None = None
        self._listeners: dict[int, asyncio.Queue[Update]] = {}

    @property
    def is_running(self) -> bool:
        return self.ready.done() and self._writer is not None

    @property
    def outage(self) -> Outage | None:
        if not self.ready.done():
            return Outage("loading", "The model is loading.")
        return None if self.is_running else Outage("stopped", "The engine has stopped.")

    @property
    def open_jobs(self) -> int:
        return len(self._listeners)

    def use_tokenizer(self, to_json: Callable[[], str]) -> None:
        self._tokenizer_json = to_json

    async def run(self, config: EngineConfig, folder: Path) -> None:
        """Runs the engine until cancelled. Raises TreadleError if it ends by itself."""
        ours, theirs = socket.socketpair()
        with theirs:
            # -P: a file in the working folder must not stand in for a library.
            command = (sys.executable, "-P", "-m", "treadle.engine.worker", str(theirs.fileno()))
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        try:
            reader, self._writer = await asyncio.open_connection(sock=ours)
            self._send(wire.Start(config, os.fsencode(folder)))
            with suppress(ConnectionError):
                await self._listen(reader)
            raise TreadleError(_explain_exit(await process.wait()))
        finally:
            if self._writer:
                self._writer.close()
            self._writer = None
            for job_id in list(self._listeners):
                self._deliver(Update(job_id, error="The engine has stopped."))
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    @contextmanager
    def submit(self, jobs: Sequence[Job]) -> Iterator[asyncio.Queue[Update]]:
        """The jobs' updates. Leaving the block cancels the jobs that have not ended."""
        queue: asyncio.Queue[Update] = asyncio.Queue()
        try:
            for job in jobs:
                self._listeners[job.id] = queue
                self._send(job)
                if not self.is_running:
                    self._deliver(Update(job.id, error="The engine is not running."))
            yield queue
        finally:
            for job in jobs:
                self.cancel(job.id)

    def cancel(self, job_id: int) -> None:
        if self._listeners.pop(job_id, None):
            self._send(Cancel(job_id))

    def _send(self, message: wire.ToEngine) -> None:
        if self._writer:
            self._writer.write(wire.encode(message))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        decoder: wire.Decoder[wire.FromEngine] = wire.Decoder(wire.FromEngine)
        while data := await reader.read(1 << 16):
            for message in decoder.feed(data):
                if isinstance(message, wire.Failure):
                    raise TreadleError(message.message)
                if isinstance(message, Limits):
                    self.ready.set_result(message)
                else:
                    for update in message:
                        self._deliver(update)

    def _deliver(self, update: Update) -> None:
        if queue := self._listeners.get(update.id):
            queue.put_nowait(update)
            if update.finish_reason or update.error:
                del self._listeners[update.id]


def _explain_exit(code: int) -> str:
    how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
    return (
        f"The engine process {how}. If memory ran out, lower --kv-cache-memory or use a smaller "
        "--load-in-low-bit; otherwise report it, with the log above."
    )
