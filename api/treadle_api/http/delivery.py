"""Sends generated replies, streamed or whole, and stops the work when the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle import TreadleError
from treadle.text.reply import Piece, Reply
from treadle_api.http.service import Service

Pieces = AsyncIterator[tuple[int, Piece]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Delivery(Response, ABC):
    """A subclass gives the reply its form."""

    def __init__(self, service: Service, replies: Sequence[Reply], is_streamed: bool) -> None:
        super().__init__()
        self._service = service
        self._replies = replies
        self._is_streamed = is_streamed

    @abstractmethod
    async def whole(self, pieces: Pieces) -> object:
        """The JSON body of a reply that is not streamed."""

    @abstractmethod
    def events(self, pieces: Pieces) -> AsyncIterator[bytes]:
        """A stream's server-sent events, the last one included."""

    @abstractmethod
    def error_events(self, error: Exception) -> bytes:
        """What ends a stream that fails."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            async with aclosing(self._service.generate(self._replies)) as pieces:
                if self._is_streamed:
                    await self._stream(pieces, send)
                else:
                    await json_response(await self.whole(pieces))(scope, receive, send)

        # Hypercorn does not cancel a handler whose client has gone.
        work, left = asyncio.create_task(respond()), asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _stream(self, pieces: Pieces, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = b""
        try:
            async for event in self.events(pieces):
                await send({"type": "http.response.body", "body": event, "more_body": True})
        except TreadleError as error:
            last = self.error_events(error)
        await send({"type": "http.response.body", "body": last})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
