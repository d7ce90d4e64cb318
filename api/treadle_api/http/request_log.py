"""Gives each request an id, and a line in the log once it has ended."""

import logging
import re
import time
import traceback
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.errors import InvalidRequestError, describe
from treadle.logs import printable
from treadle_api.http.errors import CLIENT_LEFT, StatusError
from treadle_api.http.root_path import route_path

_log = logging.getLogger(__name__)
_KEY = "treadle.record"
_SAFE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_POLLED = ("/health", "/live", "/ping", "/status", "/metrics", "/static/", "/favicon.ico")
# A message may quote the request, or another library's words about it, from its first quotation
# mark or bracket on. An apostrophe, an index and a number in brackets are not such a start.
_QUOTED = re.compile(r"""(["`{]|(?<!\w)b?'|\[(?!\d+])|\((?![\d.-]+\))).*""", re.DOTALL)


@dataclass
class Record:
    id: str
    arrived: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    notes: list[str] = field(default_factory=list)  # never the request's own text

    def note_error(self, error: Exception) -> None:
        note = f"error {getattr(error, 'code', None) or type(error).__name__}"
        if isinstance(error, InvalidRequestError | StatusError):
            where = f" in {_unquoted(error.field)[:100]}" if error.field else ""
            note += printable(f"{where}: {_unquoted(str(error))[:300]}")
        if note not in self.notes:
            self.notes.append(note)


def _unquoted(text: str) -> str:
    return _QUOTED.sub("...", text[:1000])


def record_of(scope: Scope) -> Record:
    record: Record = scope[_KEY]
    return record


class RequestLog:
    def __init__(self, app: ASGIApp, is_on: bool, unlogged: Collection[str] = ()) -> None:
        self._app = app
        self._is_on = is_on
        self._unlogged = unlogged

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        scope[_KEY] = record = Record(given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # the client has already been told
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            cause = printable(describe(error))
            _log.error("Request %s failed: %s\nTraceback:\n%s", record.id, cause, frames)
        finally:
            path = route_path(scope)
            level = logging.DEBUG if path.startswith(_POLLED) else logging.INFO
            is_wanted = self._is_on and all(p not in self._unlogged for p in (path, scope["path"]))
            if is_wanted and _log.isEnabledFor(level):
                _log.log(level, "%s", _line(scope, record))


def _line(scope: Scope, record: Record) -> str:
    client = scope["client"][0] if scope.get("client") else "-"
    target = printable(f"{scope['method']} {scope['path']}"[:200])
    outcome = f"{record.status} in {time.monotonic() - record.arrived:.2f} s"
    return ", ".join([f"Request {record.id} from {client}: {target} {outcome}", *record.notes])
