"""Messages between the server and its engine process: a length, then MessagePack."""

import struct
from typing import Generic, TypeVar

import msgspec

from treadle.config import EngineConfig
from treadle.engine.messages import Cancel, Description, Limits, Stats, Update
from treadle.scaling.placement import Placement

_LENGTH = struct.Struct("<I")
_Message = TypeVar("_Message")


class Start(msgspec.Struct, tag=True):
    config: EngineConfig
    folder: bytes  # a path need not be valid UTF-8
    placement: Placement | None
    label: str | None  # for the log, if there are several engines
    log_level: int
    beat_seconds: float  # an idle engine reports this often, to show that it is alive


class Vocabulary(msgspec.Struct, tag=True):
    tokenizer_json: str


class Add(msgspec.Struct, tag=True):
    id: int
    job: bytes  # decoded apart, so that one with a field of the wrong type fails alone


class Ready(msgspec.Struct, tag=True):
    limits: Limits
    description: Description


class Report(msgspec.Struct, tag=True):
    """Sent after each step."""

    updates: list[Update]
    stats: Stats


class Failure(msgspec.Struct, tag=True):
    message: str


ToEngine = Start | Vocabulary | Add | Cancel
FromEngine = Ready | Report | Failure


def encode(message: ToEngine | FromEngine) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Decoder(Generic[_Message]):
    """Takes bytes as they arrive, and gives the messages that are now whole."""

    def __init__(self, message_type: object) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[_Message]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
