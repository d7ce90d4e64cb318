"""One engine process, from its start to its death."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.config import EngineConfig
from treadle.engine import wire
from treadle.engine.slate import Slate, create_slate
from treadle.engine.watchdog import Watchdog
from treadle.scaling.placement import Placement

_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Death:
    cause: str  # one or two whole sentences
    job_ids: list[int]  # those that it was working on
    was_killed: bool = False  # by SIGKILL: an operator's, or the kernel's for want of memory


class Child:
    def __init__(
        self, stall_timeout: float, placement: Placement | None, label: str | None
    ) -> None:
        self._placement, self._label = placement, label
        self._watchdog = Watchdog(stall_timeout)
        self._writer: asyncio.StreamWriter | None = None

    def send(self, message: wire.ToEngine) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def run(
        self,
        config: EngineConfig,
        folder: Path,
        receive: Callable[[wire.Ready | wire.Report], None],
    ) -> Death:
        """However this ends, the process has ended too."""
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=ours)
        try:
            with theirs, os.fdopen(create_slate(), "rb") as shared:
                slate = Slate(shared.fileno())
                process = await _spawn(theirs.fileno(), shared.fileno())
            self.send(self._start(config, folder))
            cause = await self._outlive(process, reader, receive)
        finally:
            self._writer.transport.abort()
        if cause:
            return Death(cause, slate.read())
        code = await process.wait()
        return Death(_explain_exit(code), slate.read(), was_killed=code == -signal.SIGKILL)

    def _start(self, config: EngineConfig, folder: Path) -> wire.Start:
        return wire.Start(
            config=config,
            folder=os.fsencode(folder),
            placement=self._placement,
            label=self._label,
            log_level=logging.getLogger("treadle").getEffectiveLevel(),
            beat_seconds=self._watchdog.interval,
        )

    async def _outlive(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        receive: Callable[[wire.Ready | wire.Report], None],
    ) -> str | None:
        """The cause of its end, unless that is just its exit code."""
        listening = asyncio.create_task(self._listen(reader, receive))
        stalling = asyncio.create_task(self._watchdog.wait_for_stall(process.pid))
        try:
            await asyncio.wait([listening, stalling], return_when=asyncio.FIRST_COMPLETED)
            if not listening.done():
                return (
                    f"The engine process {stalling.result()}. "
                    "If this machine is really so slow, raise --stall-timeout."
                )
            if not (failure := listening.result()):
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
            return failure
        finally:
            listening.cancel()
            stalling.cancel()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _listen(
        self, reader: asyncio.StreamReader, receive: Callable[[wire.Ready | wire.Report], None]
    ) -> str | None:
        decoder: wire.Decoder[wire.FromEngine] = wire.Decoder(wire.FromEngine)
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                self._watchdog.feed()
                for message in decoder.feed(data):
                    if isinstance(message, wire.Failure):
                        return message.message
                    receive(message)
        return None


async def _spawn(*descriptors: int) -> asyncio.subprocess.Process:
    # -P: a file in the working folder must not stand in for a library.
    command = (sys.executable, "-P", "-m", "treadle.engine.worker", *map(str, descriptors))
    # In a session of its own, it does not get a terminal's Ctrl-C.
    return await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
    )


def _explain_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return (
            f"The engine process was ended by signal {-code}. If memory ran out, lower "
            "--kv-cache-memory or use a smaller --load-in-low-bit."
        )
    how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
    return f"The engine process {how}. Report it with the log, or try another --backend."
