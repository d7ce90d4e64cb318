"""Errors in Anthropic's shape."""

from treadle_api.http.errors import Failure
from treadle_api.http.fields import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(failure: Failure) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    message = failure.message
    if failure.overflow:
        # Claude Code compacts on these words, and reads from the numbers how much must go.
        message = "prompt is too long: {} tokens > {} maximum".format(*failure.overflow)
    error = {"type": _TYPES.get(failure.status, usual), "message": message}
    return {"type": "error", "error": error}
