"""The body or the events of a chat or text completion."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence

import msgspec

from treadle.text.reply import Piece, Reply
from treadle_api.http.delivery import Delivery, Pieces
from treadle_api.http.errors import error_reply
from treadle_api.http.formats import Format, Json
from treadle_api.http.schemas import Body
from treadle_api.http.service import Service

_DONE = b"data: [DONE]\n\n"


class Generation(Delivery):
    def __init__(
        self, service: Service, body: Body, replies: Sequence[Reply], format: Format
    ) -> None:
        super().__init__(service, replies, body.stream)
        self._request = body
        self._format = format
        self._head = {
            "id": f"{format.id_prefix}-{uuid.uuid4().hex}",
            "object": format.chunk_object if body.stream else format.whole_object,
            "created": int(time.time()),
            "model": service.model_name,
        }

    async def whole(self, pieces: Pieces) -> Json:
        wholes = [Piece() for _ in self._replies]
        async for index, piece in pieces:
            wholes[index].extend(piece)
        choices = [self._format.whole(index, whole) for index, whole in enumerate(wholes)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def events(self, pieces: Pieces) -> AsyncIterator[bytes]:
        with_usage = self._request.stream_options.include_usage
        head = {**self._head, "usage": None} if with_usage else self._head
        begun: set[int] = set()
        async for index, piece in pieces:
            choice = self._format.chunk(index, piece, is_first=index not in begun)
            begun.add(index)
            yield _event({**head, "choices": [choice]})
        if with_usage:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield _DONE

    def error_events(self, error: Exception) -> bytes:
        return _event(error_reply(error)[1]) + _DONE

    def _usage(self) -> Json:
        prompt = sum(len(reply.job.prompt) for reply in self._replies[:: self._request.n])
        completion = sum(reply.generated for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)
