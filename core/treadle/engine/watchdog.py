"""Tells an engine that is slow from one that will never answer."""

import asyncio
from contextlib import suppress

import psutil

# From outside, a spinning hang looks like a long step, so one that computes is given longer.
_BUSY_FACTOR = 5


class Watchdog:
    """Progress is a message from the engine. While it loads, so is reading or taking memory."""

    def __init__(self, stall_timeout: float) -> None:
        self.interval = min(1.0, stall_timeout / 4)
        self._timeout = stall_timeout
        self._is_loading = True
        # In ticks and not by the clock: time in which the server was frozen too does not count.
        self._silent = self._still = 0

    def feed(self) -> None:
        self._is_loading, self._silent, self._still = False, 0, 0

    async def wait_for_stall(self, pid: int) -> str:
        """Returns what the engine did, to follow "The engine process"."""
        now: tuple[float, ...] = _usage(pid)
        while True:
            await asyncio.sleep(self.interval)
            # Only a new peak counts: the kernel may take memory from a process that does nothing.
            before, now = now, tuple(map(max, now, _usage(pid)))
            has_grown = self._is_loading and now[1:] != before[1:]
            self._silent = 0 if has_grown else self._silent + 1
            self._still = self._still + 1 if now == before else 0
            if self._still * self.interval > self._timeout:
                return f"made no progress and used no CPU for {self._timeout:g} s"
            if self._silent * self.interval > self._timeout * _BUSY_FACTOR:
                return f"made no progress for {self._timeout * _BUSY_FACTOR:g} s"


def _usage(pid: int) -> tuple[float, int, int]:
    """CPU time, resident memory, and bytes read from storage."""
    seconds, memory, read = 0.0, 0, 0
    # Not every system counts reads.
    with suppress(psutil.Error, AttributeError, OSError, ValueError):
        process = psutil.Process(pid)
        seconds, memory = sum(process.cpu_times()[:4]), process.memory_info().rss
        read = process.io_counters().read_bytes
    return seconds, memory, read
