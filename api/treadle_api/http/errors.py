"""Errors in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException

from treadle import InvalidRequestError, TreadleError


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
        case TreadleError():
            status = 500
        case _:
            status, message = 500, "The server failed. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    # A message may quote the request, whose JSON can hold half of a surrogate pair.
    message, field = _encodable(message), field and _encodable(field)
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
