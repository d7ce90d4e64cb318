"""Shared memory in which the engine notes the jobs that it is working on. It outlasts a crash."""

import mmap
import os
import tempfile
from array import array

_MOST_JOBS = 1 << 16
_ID_BYTES = 8


def create_slate() -> int:
    if hasattr(os, "memfd_create"):  # which needs no writable folder
        descriptor = os.memfd_create("treadle-slate")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, (1 + _MOST_JOBS) * _ID_BYTES)
    return descriptor


class Slate:
    """A count, then the ids."""

    def __init__(self, descriptor: int) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")

    def write(self, job_ids: list[int]) -> None:
        ids = array("q", job_ids[:_MOST_JOBS])
        self._cells[0] = 0
        self._cells[1 : 1 + len(ids)] = ids
        self._cells[0] = len(ids)

    def read(self) -> list[int]:
        return self._cells[1 : 1 + self._cells[0]].tolist()
