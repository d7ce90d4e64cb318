"""Activations and batches on the device."""

import ctypes
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from treadle_xpu_sycl.sycl import abi
from treadle_xpu_sycl.sycl.queue import Growing, Queue


class Buffer:
    """A float32 matrix whose number of rows changes from batch to batch."""

    def __init__(self, queue: Queue, width: int, selected: bool = False) -> None:
        self.width = width
        self.selected = selected  # it has a row for each logit row, not for each token
        self.storage = abi.Storage()
        self._memory = Growing(queue)

    def resize(self, rows: int) -> None:
        self.storage.data, self.storage.rows = self._memory.reserve(4 * rows * self.width), rows

    def whole(self) -> "Value":
        return Value(self, 0, self.width)


@dataclass(frozen=True)
class Value:
    """Some of a buffer's columns. The library's functions take it as a view."""

    buffer: Buffer
    offset: int
    columns: int

    def part(self, offset: int, columns: int) -> "Value":
        return replace(self, offset=self.offset + offset, columns=columns)

    @cached_property
    def _as_parameter_(self) -> object:
        storage = ctypes.pointer(self.buffer.storage)
        return ctypes.byref(abi.View(storage, self.offset, self.buffer.width, self.columns))


class DeviceBatch:
    """The library's functions take it as the batch that was sent last."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._memory = queue, Growing(queue)
        self._batch = abi.Batch()
        self._as_parameter_ = ctypes.byref(self._batch)

    def send(self, **tensors: Tensor) -> None:
        """Those fields of a `Batch` that the kernels will read, in one copy."""
        joined = np.concatenate([t.numpy().ravel() for t in tensors.values()], dtype=np.int32)
        address, batch = self._memory.reserve(joined.nbytes), self._batch
        self._queue.send(address, joined)
        for name, tensor in tensors.items():
            setattr(batch, name, address)
            address += joined.itemsize * tensor.numel()
        if "block_tables" in tensors:
            batch.sequences, batch.table_width = tensors["block_tables"].shape


def check_indexes(name: str, indexes: Tensor, end: int) -> None:
    """A device does not check them: it would answer wrongly, or hang."""
    values = indexes.numpy()
    if values.size and not 0 <= values.min() <= values.max() < end:
        raise IndexError(f"{name} must be from 0 to {end - 1}")
