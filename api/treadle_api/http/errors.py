"""What a client is told of a failure. Each protocol writes that in its own shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treadle import InvalidRequestError, TreadleError
from treadle.text.frontend import ContextLengthError

CLIENT_LEFT = 499  # nginx's status for it, seen only in the log
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    413: {"connection": "close"},
    429: {"retry-after": "5"},
    503: {"retry-after": "5"},
}


class StatusError(TreadleError):
    def __init__(self, status: int, message: str, code: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    field: str | None
    code: str | None
    # If the prompt alone is too long: its tokens, and the most that leave room for a reply.
    overflow: tuple[int, int] | None


ErrorShape = Callable[[Failure], dict[str, Any]]


def failure_of(error: Exception) -> Failure:
    message, field, code = str(error), None, None
    match error:
        case StatusError():
            status, field, code = error.status, error.field, error.code
        case InvalidRequestError():
            status, field, code = 400, error.field, error.code
        case HTTPException():
            status, message = error.status_code, f"{error.detail}. Check the path and the method."
        case ClientDisconnect():
            status, message = CLIENT_LEFT, "The connection closed before the reply began."
        case TreadleError():
            status = 500
        case _:
            status, message = 500, "The server failed. Its log has the cause."
    overflow = None
    if isinstance(error, ContextLengthError) and error.prompt_tokens >= error.max_model_len:
        overflow = error.prompt_tokens, error.max_model_len - 1
    # A message may quote the request, whose JSON can hold half of a surrogate pair.
    return Failure(status, _encodable(message), field and _encodable(field), code, overflow)


def openai_error(failure: Failure) -> dict[str, Any]:
    """Also the shape on routes that belong to no protocol, such as /health."""
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    details = {"param": failure.field, "code": failure.code}
    return {"error": {"message": failure.message, "type": kind, **details}}


def error_headers(error: Exception, status: int) -> dict[str, str]:
    if isinstance(error, HTTPException):
        return dict(error.headers or {})
    return _HEADERS.get(status, {})


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
