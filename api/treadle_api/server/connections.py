"""Serves an application on Hypercorn, and keeps it clear of the ways in which that loses track.

In HTTP/1.1, Hypercorn stops reading once a byte follows the open request, so it misses the client's
leaving. In HTTP/2, it drops the whole connection if data comes for a stream that it has answered,
it never forgets a stream that has no answer, and it waits for ever to send to a client that left.
"""

import asyncio
import select
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import hypercorn.asyncio
from hypercorn.config import Config, Sockets
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle_api.http.errors import CLIENT_LEFT

_LOOK_SECONDS = 0.5
_HANG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)  # the first is Linux's own
_TIDY_SECONDS = 2  # for a handler to end by itself, once its client has left
# An early answer waits for the rest of the body, since some clients would stop sending it and yet
# leave the stream open. The stream's end waits longer.
_HOLD_ANSWER_SECONDS = 5
_HOLD_END_SECONDS = 120
_END: Message = {"type": "http.response.body"}


class _Listener(socket.socket):
    def __init__(self, plain: socket.socket) -> None:
        super().__init__(fileno=plain.detach())
        self.setblocking(False)
        # By the client's address and the server's.
        self.accepted: WeakValueDictionary[Any, socket.socket] = WeakValueDictionary()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self.accepted[address[:2], connection.getsockname()[:2]] = connection
        return connection, address


class HttpConfig(Config):
    """For one listening socket, whose connections it can find."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__()
        self._listener = _Listener(listener)

    def create_sockets(self) -> Sockets:
        ours: list[socket.socket] = [self._listener]
        return Sockets(ours, [], []) if self.ssl_enabled else Sockets([], ours, [])

    def connection_of(self, scope: Scope) -> socket.socket | None:
        return self._listener.accepted.get((scope["client"], scope["server"]))


async def serve(
    app: ASGIApp, config: HttpConfig, *, shutdown_trigger: Callable[[], Awaitable[object]]
) -> None:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
        elif scope["http_version"] == "2":
            await _Stream(receive, send).run(app, scope)
        else:
            await _Exchange(receive, send, config.connection_of(scope)).run(app, scope)

    await hypercorn.asyncio.serve(guarded, config, shutdown_trigger=shutdown_trigger)  # type: ignore[arg-type]


class _Answer:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._has_started = self.has_ended = False

    async def send(self, message: Message) -> None:
        self._has_started, self.has_ended = True, _is_last(message)
        await self._send(message)

    async def end(self) -> None:
        """Only then does Hypercorn let go of the request."""
        if not self._has_started:
            await self.send({"type": "http.response.start", "status": CLIENT_LEFT})
        await self.send(_END)


class _Exchange:
    """A request in HTTP/1.1."""

    def __init__(self, receive: Receive, send: Send, connection: socket.socket | None) -> None:
        self._receive, self._answer, self._connection = receive, _Answer(send), connection
        self._is_cut = False

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        await app(scope, self._next, self._answer.send)
        # Not on an open connection, where half an answer would then look whole.
        if not self._answer.has_ended and (self._is_cut or self._open_socket() is None):
            with suppress(Exception):  # it is refused if it falls short of its stated length
                await self._answer.end()

    async def _next(self) -> Message:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    return await self._receive()
            if (connection := self._open_socket()) and _has_hung_up(connection):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                self._is_cut = True
            if self._is_cut or connection is None:
                return {"type": "http.disconnect"}

    def _open_socket(self) -> socket.socket | None:
        return self._connection if self._connection and self._connection.fileno() >= 0 else None


class _Stream:
    """A request in HTTP/2."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._answer = receive, _Answer(send)
        self._inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._wants_body = True
        self._body_ended = asyncio.Event()
        self._is_end_held = False

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        reading = asyncio.create_task(self._read())
        try:
            await _run_beside(reading, app(scope, self._inbox.get, self._send))
            if self._is_end_held:
                await self._wait_for_body(_HOLD_END_SECONDS)
            if not self._answer.has_ended and (self._is_end_held or reading.done()):
                await _run_beside(reading, self._answer.end())
        finally:
            reading.cancel()

    async def _read(self) -> None:
        """Until the stream closes. A body that nobody read would hold up the other streams."""
        while (message := await self._receive())["type"] != "http.disconnect":
            if not message.get("more_body"):
                self._body_ended.set()
            if self._wants_body or self._body_ended.is_set():
                self._inbox.put_nowait(message)
        self._body_ended.set()
        self._inbox.put_nowait(message)

    async def _send(self, message: Message) -> None:
        if self._wants_body:
            self._wants_body = False
            await self._wait_for_body(_HOLD_ANSWER_SECONDS)
        if _is_last(message) and not self._body_ended.is_set():
            self._is_end_held, message = True, {**message, "more_body": True}
        await self._answer.send(message)

    async def _wait_for_body(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._body_ended.wait()


async def _run_beside(reading: asyncio.Task[None], work: Awaitable[None]) -> None:
    """The work is cancelled if it goes on for long after the reading has ended."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, reading], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([task], timeout=_TIDY_SECONDS)
    finally:
        task.cancel()
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def _has_hung_up(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, _HANG_UP)
    return bool(poll.poll(0))


def _is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")
