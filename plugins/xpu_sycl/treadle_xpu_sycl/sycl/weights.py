"""Weights in device memory."""

import ctypes
from itertools import accumulate

from treadle.backend import WEIGHT_FORMATS, Weight
from treadle_xpu_sycl.sycl import abi
from treadle_xpu_sycl.sycl.operands import DeviceBatch, Value
from treadle_xpu_sycl.sycl.packing import PANEL_ROWS, encoding_of, pack
from treadle_xpu_sycl.sycl.queue import Launch, Memory, Queue

# This bounds each allocation, the host memory for packing, and the GEMM's scratch memory.
_SLAB_VALUES = 2**26
_ALIGNMENT = 256


class Slab:
    """A run of a weight's rows, in one allocation."""

    def __init__(self, queue: Queue, weight: Weight, first: int, end: int) -> None:
        format, arrays = WEIGHT_FORMATS[weight.format], pack(weight, slice(first, end))
        sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values())
        *offsets, size = accumulate(sizes, initial=0)
        self.memory = Memory(queue, size)
        slab = abi.Slab(
            encoding=abi.ENCODINGS.index(encoding_of(format)),
            first_row=first,
            rows=end - first,
            columns=weight.shape[1],
            least=format.least,
            table=format.table,
        )
        self._as_parameter_ = ctypes.byref(slab)
        with queue.then_wait():
            for (name, array), offset in zip(arrays.items(), offsets, strict=True):
                setattr(slab, name, self.memory.address + offset)
                queue.send(self.memory.address + offset, array)


class DeviceWeight:
    def __init__(self, queue: Queue, weight: Weight, slab_values: int = _SLAB_VALUES) -> None:
        self._queue = queue
        self.rows, self.columns = weight.shape
        count = -(-self.rows * self.columns // slab_values)
        each = -(-self.rows // (count * PANEL_ROWS)) * PANEL_ROWS
        self.slabs = [
            Slab(queue, weight, first, min(self.rows, first + each))
            for first in range(0, self.rows, each)
        ]

    def multiply(
        self, x: Value, out: Value, bias: Memory | None = None, residual: Value | None = None
    ) -> list[Launch]:
        if x.columns != self.columns:
            raise ValueError(f"a weight of {self.columns} columns got activations of {x.columns}")
        return [self._queue.bind("linear", slab, x, bias, residual, out) for slab in self.slabs]

    def look_up(
        self, batch: DeviceBatch, out: Value, by_position: bool = False, offset: int = 0
    ) -> list[Launch]:
        arguments = batch, by_position, offset, out
        return [self._queue.bind("embed", slab, *arguments) for slab in self.slabs]
