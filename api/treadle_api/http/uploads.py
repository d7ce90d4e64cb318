"""Limits on a request's body: its size, how slowly it may arrive, and the size of all together."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle_api.http.errors import StatusError

_PATIENCE_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 1000
# Closing a socket that has unread data resets it, which can destroy a refusal on its way.
_LINGER_SECONDS = 2
_LINGER_BYTES = 4_000_000
# A body is in memory, in one form or another, until its request ends.
_TOTAL_BYTES = 256_000_000
_UNCOUNTED_BYTES = 64_000  # of each body, so that large ones cannot shut out the usual ones


@dataclass
class _Room:
    total: int
    used: int = 0


class LimitUploads:
    def __init__(self, app: ASGIApp, max_size: int) -> None:
        self._app = app
        self._max_size = max_size
        self._room = _Room(max(_TOTAL_BYTES, 2 * max_size))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = _Upload(scope, receive, send, self._max_size, self._room)
        try:
            await self._app(scope, upload.receive, upload.send)
        finally:
            upload.hold(0)


class _Upload:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, max_size: int, room: _Room
    ) -> None:
        self._receive, self._send = receive, send
        self._max_size, self._room = max_size, room
        self._held = 0
        length = Headers(scope=scope).get("content-length", "")
        self._declared = float(length) if length.isdecimal() else 0
        self._size = 0
        self._is_complete = False
        self._credit = _PATIENCE_SECONDS  # seconds: waiting spends them, and bytes earn them back

    async def receive(self) -> Message:
        if self._is_complete:
            return await self._receive()
        self._check_size(self._declared)
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._credit):
                message = await self._next()
        except TimeoutError:
            text = "The request's body stalled or came too slowly. Send it again."
            raise StatusError(408, text, "upload_timeout") from None
        earned = len(message.get("body", b"")) / _SLOWEST_BYTES_PER_SECOND
        self._credit = min(_PATIENCE_SECONDS, self._credit - (time.monotonic() - start) + earned)
        self._check_size(self._size)
        self.hold(self._size)
        return message

    def hold(self, size: int) -> None:
        """Only what has come takes room, or a few slow uploads could book all of it."""
        self._room.used -= self._held
        self._held = max(0, size - _UNCOUNTED_BYTES)
        self._room.used += self._held

    async def send(self, message: Message) -> None:
        if self._is_complete or message["type"] != "http.response.body" or message.get("more_body"):
            return await self._send(message)
        await self._send({**message, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await self._discard(self._max_size + _LINGER_BYTES)
        # Hypercorn cannot end a response while its queue of unread chunks is full.
        discarding = asyncio.create_task(self._discard(math.inf))
        try:
            return await self._send({"type": "http.response.body"})
        finally:
            discarding.cancel()

    async def _next(self) -> Message:
        message = await self._receive()
        self._size += len(message.get("body", b""))
        self._is_complete = not message.get("more_body")
        return message

    async def _discard(self, up_to: float) -> None:
        while not self._is_complete and self._size < up_to:
            await self._next()

    def _check_size(self, size: float) -> None:
        if size > self._max_size:
            text = f"The body is over {self._max_size} bytes. Send less, or raise --max-body-size."
            raise StatusError(413, text, "body_too_large")
        if size - _UNCOUNTED_BYTES - self._held > self._room.total - self._room.used:
            self.hold(0)  # at once, so that the others are not refused too
            text = (
                f"The bodies of open requests would pass {self._room.total} bytes in all. "
                "Try again later."
            )
            raise StatusError(429, text, "too_many_uploads")
