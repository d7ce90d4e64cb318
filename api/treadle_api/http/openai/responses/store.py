"""Stored responses. They are kept in memory, so a restart of the server forgets them."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from cachetools import TTLCache
from pydantic import TypeAdapter

from treadle_api.http.errors import StatusError
from treadle_api.http.fields import Json
from treadle_api.http.openai.responses.items import Item

_MAX_BYTES = 256_000_000
_MAX_BYTES_EACH = 32_000_000
_MAX_RESPONSES = 10_000
_MAX_SECONDS = 24 * 3600


class _Stored(NamedTuple):
    """As JSON, whose size is known. Each has its whole conversation, and so needs no other."""

    input: bytes
    response: bytes


def item_id(prefix: str, response_id: str, index: int) -> str:
    """From which the item can be found again."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def encode_items(items: Sequence[Item]) -> bytes:
    return msgspec.json.encode([item.model_dump(exclude_none=True) for item in items])


class ResponseStore:
    """A response is found only by its `owner`. When it is full, the least recently used goes."""

    def __init__(
        self,
        max_bytes: int = _MAX_BYTES,
        max_responses: int = _MAX_RESPONSES,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        def size(stored: _Stored) -> int:
            # With a least size for each, the one limit bounds their number too.
            return max(len(stored.input) + len(stored.response), max_bytes // max_responses)

        self._cache = TTLCache[tuple[bytes, str], _Stored](max_bytes, _MAX_SECONDS, clock, size)
        self._lock = threading.Lock()  # requests are prepared in threads
        self._items = TypeAdapter(list[Item])

    def add(self, owner: bytes, input: bytes, response: Json) -> None:
        stored = _Stored(input, msgspec.json.encode(response))
        if self._cache.getsizeof(stored) <= min(_MAX_BYTES_EACH, self._cache.maxsize):
            with self._lock:
                self._cache[owner, response["id"]] = stored

    def response(self, owner: bytes, id: str) -> bytes:
        return self._find(owner, id, None).response

    def delete(self, owner: bytes, id: str) -> None:
        with self._lock:
            if self._cache.pop((owner, id), None) is None:
                raise _not_found(id, None)

    def conversation(self, owner: bytes, id: str) -> list[Item]:
        """The response's input, and then its output."""
        stored = self._find(owner, id, "previous_response_id")
        output = msgspec.json.decode(stored.response)["output"]
        return self._items.validate_python(msgspec.json.decode(stored.input) + output)

    def items(self, owner: bytes, ids: Sequence[str]) -> dict[str, Item]:
        """Items of responses' outputs, by their ids."""
        found: dict[str, Json] = {}
        for id in ids:
            if id not in found:
                key = id.partition("_")[2].partition("_")[0]
                response = msgspec.json.decode(self._find(owner, f"resp_{key}", "input").response)
                found |= {item["id"]: item for item in response["output"]}
            if id not in found:
                raise _not_found(id, "input")
        return dict(zip(found, self._items.validate_python(list(found.values())), strict=True))

    def _find(self, owner: bytes, id: str, field: str | None) -> _Stored:
        with self._lock:
            self._cache.expire()
            if (stored := self._cache.get((owner, id))) is None:
                raise _not_found(id, field)
            return stored


def _not_found(id: str, field: str | None) -> StatusError:
    cause = f"{id[:100]!r} was never stored, or has been deleted or dropped"
    if field is None:
        return StatusError(404, f"{cause}.", "response_not_found")
    message = f"{field} needs a stored response, and {cause}. Send the whole conversation as input."
    return StatusError(400, message, "previous_response_not_found", field)
