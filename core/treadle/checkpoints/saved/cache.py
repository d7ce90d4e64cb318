"""Converted weights on disk, so that a slow conversion is done once.

An entry is one file. Its first line is a label that names the model, and then comes a record for
each matrix in the order that they are loaded. A record is its length, a checksum, and the weight in
MessagePack. The checksum starts from the entry's key, its label and the matrix's name, so a record
that is in the wrong place fails it too.
"""

import logging
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import torch

from treadle.backend import ALL_FORMATS, Weight
from treadle.checkpoints.cache_files import discard, evict_oldest, finish, open_partial
from treadle.checkpoints.saved.conversions import SUFFIX, conversions_folder, read_label
from treadle.checkpoints.saved.packing import pack, planes, unpack
from treadle.config import format_size, parse_size
from treadle.errors import TreadleError, describe

_log = logging.getLogger(__name__)

# Raise it whenever the records change, or the same source would be converted to other weights.
VERSION = 2
_LIMIT_VARIABLE, _LIMIT = "TREADLE_WEIGHT_CACHE_SIZE", "50GB"
_HEADER = struct.Struct("<QI")


class DamagedEntryError(Exception):
    pass


class _Record(msgspec.Struct):
    format: str
    columns: int
    tensors: dict[str, tuple[str, int, memoryview]]  # each one's type, rows and bytes


@dataclass(frozen=True)
class WeightCache:
    folder: Path
    limit: int  # bytes

    @staticmethod
    def of_user() -> "WeightCache":
        try:
            limit = parse_size(os.environ.get(_LIMIT_VARIABLE) or _LIMIT)
        except TreadleError as error:
            raise TreadleError(f"{_LIMIT_VARIABLE}: {error}") from None
        return WeightCache(conversions_folder(), limit)

    def path(self, key: str) -> Path:
        return self.folder / f"v{VERSION}-{key}{SUFFIX}"

    def has(self, key: str) -> bool:
        return self.limit > 0 and os.access(self.path(key), os.F_OK)

    @contextmanager
    def reading(self, key: str) -> Iterator[Callable[[str], Weight]]:
        """A function from the next matrix's name to its weight. Both raise DamagedEntryError."""
        with ExitStack() as stack:
            with _as_damage():
                file = stack.enter_context(self.path(key).open("rb"))
                label = read_label(file)
            with suppress(OSError):  # a cache that is read-only still serves
                os.utime(file.fileno())
            yield lambda name: _read(file, key + label + name)

    @contextmanager
    def writing(self, key: str, label: str, size: int) -> Iterator[Callable[[str, Weight], None]]:
        """A function that adds a matrix, to an entry of about `size` bytes. It never fails."""
        file: IO[bytes] | None = None

        @contextmanager
        def or_give_up() -> Iterator[None]:
            nonlocal file
            try:
                yield
            except OSError as error:
                _log.warning(
                    "The converted weights cannot be kept in %s (%s), so every start converts them "
                    "again. Set XDG_CACHE_HOME to a writable folder, or use `treadle quantize`.",
                    *(self.folder, error.strerror),
                )
                discard(file)
                file = None

        def add(name: str, weight: Weight) -> None:
            with or_give_up():
                if file:
                    _write(file, key + label + name, weight)

        try:
            with or_give_up():
                if self._make_room(key, size):
                    file = open_partial(self.folder, SUFFIX)
                    file.write(label.encode())
            yield add
            with or_give_up():
                if file:
                    finish(file, self.path(key))
                    self._evict(self.limit)  # another start may have counted on the same room
        finally:
            discard(file)

    def _evict(self, room: int) -> None:
        """Deletes the entries that were used longest ago."""
        evict_oldest(self.folder, lambda name: name.endswith(SUFFIX), room)

    def _make_room(self, key: str, size: int) -> bool:
        if size > self.limit:
            if self.limit:
                _log.warning(
                    "The converted weights take %s, and are not kept. Raise %s, which is %s.",
                    *(format_size(size), _LIMIT_VARIABLE, format_size(self.limit)),
                )
            return False
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.path(key).unlink(missing_ok=True)
        self._evict(self.limit - size)
        if shutil.disk_usage(self.folder).free < 2 * size:
            raise OSError(None, "they would take over half of the free space")
        return True


def _write(file: IO[bytes], seed: str, weight: Weight) -> None:
    traits = ALL_FORMATS[weight.format]
    tensors = weight.tensors | (pack(weight.codes, traits) if planes(traits) else {})
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    fields = {name: (a.dtype.str, len(a), a.data.cast("B")) for name, a in arrays.items()}
    record = msgspec.msgpack.encode(_Record(weight.format, weight.shape[1], fields))
    file.write(_HEADER.pack(len(record), _checksum(seed, memoryview(record))))
    file.write(record)


def _read(file: IO[bytes], seed: str) -> Weight:
    with _as_damage():
        length, checksum = _HEADER.unpack(file.read(_HEADER.size))
        if length > os.fstat(file.fileno()).st_size - file.tell():
            raise DamagedEntryError("it is cut off")
        data = np.fromfile(file, np.uint8, length).data
    if _checksum(seed, data) != checksum:
        raise DamagedEntryError("a checksum is wrong")
    record = msgspec.msgpack.decode(data, type=_Record)
    tensors = {}
    for name, (dtype, rows, raw) in record.tensors.items():
        array = np.require(np.frombuffer(raw, dtype), requirements=["ALIGNED", "WRITEABLE"])
        tensors[name] = torch.from_numpy(array).view(rows, -1)
    traits = ALL_FORMATS[record.format]
    if packed := {plane: tensors.pop(plane) for plane in planes(traits)}:
        tensors["codes"] = unpack(packed, traits, record.columns)
    return Weight(format=record.format, **tensors)


def _checksum(seed: str, data: memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(seed.encode()))


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, struct.error) as error:
        raise DamagedEntryError(describe(error)) from error
