"""Errors in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treadle import InvalidRequestError, TreadleError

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


def error_reply(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    message, field, code = str(error), None, None
    match error:
        case StatusError():
            status, field, code = error.status, error.field, error.code
        case InvalidRequestError():
            status, field, code = 400, error.field, error.code
        case HTTPException():
            status, message = error.status_code, f"{error.detail}. Check the path and the method."
        case ClientDisconnect():
            status, message = CLIENT_LEFT, "The connection closed before the body was complete."
        case TreadleError():
            status = 500
        case _:
            status, message = 500, "The server failed. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    # A message may quote the request, whose JSON can hold half of a surrogate pair.
    message, field = _encodable(message), field and _encodable(field)
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def error_headers(error: Exception, status: int) -> dict[str, str]:
    if isinstance(error, HTTPException):
        return dict(error.headers or {})
    return _HEADERS.get(status, {})


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
