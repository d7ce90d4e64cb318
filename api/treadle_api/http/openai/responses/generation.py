"""The body or the events of a response."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator

from treadle.text.reply import Piece, Reply
from treadle_api.http.delivery import Delivery, Pieces, event_data
from treadle_api.http.errors import error_reply
from treadle_api.http.openai.formats import Scores
from treadle_api.http.openai.responses.body import ResponsesBody
from treadle_api.http.openai.responses.output import Events, Output
from treadle_api.http.reading import Json
from treadle_api.http.service import Service


class ResponseGeneration(Delivery):
    def __init__(self, service: Service, body: ResponsesBody, reply: Reply, scores: Scores) -> None:
        super().__init__(service, [reply], body.stream)
        self._reply = reply
        self._output = Output(scores)
        self._numbers = itertools.count()
        self._begun = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            "temperature": reply.job.temperature,
            "top_p": reply.job.top_p,
            **body.echo(),
        }

    async def whole(self, pieces: Pieces) -> Json:
        async for _, piece in pieces:
            deque(self._add(piece), maxlen=0)  # the items are built as the events are taken
        return self._ended()

    async def events(self, pieces: Pieces) -> AsyncIterator[bytes]:
        begun = {"response": self._begun}
        yield self._event("response.created", begun) + self._event("response.in_progress", begun)
        async for _, piece in pieces:
            if events := self._written(self._add(piece)):
                yield events
        response = self._ended()
        yield self._event(f"response.{response['status']}", {"response": response})

    def error_events(self, error: Exception) -> bytes:
        body = error_reply(error)[1]
        failure = {"code": "server_error", "message": body["error"]["message"]}
        failed = {**self._begun, "status": "failed", "error": failure}
        return (
            self._written(self._output.close("incomplete"))
            # The SDK raises only for an event that has the error in the usual shape too.
            + self._event("error", {**failure, "param": None, **body})
            + self._event("response.failed", {"response": failed})
        )

    def _add(self, piece: Piece) -> Events:
        return self._output.add(piece, self._reply.stop_reason is not None)

    def _ended(self) -> Json:
        reply, prompt = self._reply, len(self._reply.job.prompt)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.generated,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": prompt + reply.generated,
        }
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if reply.finish_reason != "stop":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        elif self._output.items[-1]["status"] == "incomplete":
            ending = {"status": "incomplete"}  # the specification has no reason for a stop string
        return {**self._begun, "usage": usage, **ending}

    def _written(self, events: Events) -> bytes:
        return b"".join(self._event(f"response.{kind}", fields) for kind, fields in events)

    def _event(self, kind: str, fields: Json) -> bytes:
        data = event_data({"type": kind, "sequence_number": next(self._numbers), **fields})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)
