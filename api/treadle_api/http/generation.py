"""Sends generated replies, streamed or whole, and stops the work when the client leaves."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle import TreadleError
from treadle.text.reply import Piece, Reply
from treadle_api.http.errors import error_reply
from treadle_api.http.formats import Format, Json
from treadle_api.http.schemas import Body
from treadle_api.http.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Generation(Response):
    def __init__(
        self, service: Service, body: Body, replies: Sequence[Reply], format: Format
    ) -> None:
        super().__init__()
        self._service = service
        self._request = body
        self._replies = replies
        self._format = format
        self._head = {
            "id": f"{format.id_prefix}-{uuid.uuid4().hex}",
            "object": format.chunk_object if body.stream else format.whole_object,
            "created": int(time.time()),
            "model": service.model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            async with aclosing(self._service.generate(self._replies)) as pieces:
                if self._request.stream:
                    await self._stream(pieces, send)
                else:
                    await json_response(await self._collect(pieces))(scope, receive, send)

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

    async def _collect(self, pieces: AsyncIterator[tuple[int, Piece]]) -> Json:
        wholes = [Piece() for _ in self._replies]
        async for index, piece in pieces:
            wholes[index].extend(piece)
        choices = [self._format.whole(index, whole) for index, whole in enumerate(wholes)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def _stream(self, pieces: AsyncIterator[tuple[int, Piece]], send: Send) -> None:
        async def send_event(content: Json) -> None:
            data = b"data: %b\n\n" % msgspec.json.encode(content)
            await send({"type": "http.response.body", "body": data, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        with_usage = self._request.stream_options.include_usage
        head = {**self._head, "usage": None} if with_usage else self._head
        begun: set[int] = set()
        try:
            async for index, piece in pieces:
                choice = self._format.chunk(index, piece, is_first=index not in begun)
                begun.add(index)
                await send_event({**head, "choices": [choice]})
            if with_usage:
                await send_event({**head, "choices": [], "usage": self._usage()})
        except TreadleError as error:
            await send_event(error_reply(error)[1])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _usage(self) -> Json:
        prompt = sum(len(reply.job.prompt) for reply in self._replies[:: self._request.n])
        completion = sum(reply.generated for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
