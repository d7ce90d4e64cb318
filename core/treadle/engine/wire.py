"""Messages between the server and its engine process: a length, then MessagePack."""

import struct
from typing import Generic, TypeVar

import msgspec

from treadle.config import EngineConfig
from treadle.engine.messages import Cancel, Job, Limits, Update

_LENGTH = struct.Struct("<I")
_Message = TypeVar("_Message")


class Start(msgspec.Struct, tag=True):
    config: EngineConfig
    folder: bytes  # a path need not be valid UTF-8


class Failure(msgspec.Struct, tag=True):
    message: str


ToEngine = Start | Job | Cancel
FromEngine = Limits | Failure | list[Update]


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
