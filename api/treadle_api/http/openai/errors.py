"""Errors in OpenAI's shape."""

from treadle_api.http.errors import Failure
from treadle_api.http.fields import Json


def openai_error(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    details = {"param": failure.field, "code": failure.code}
    return {"error": {"message": failure.message, "type": kind, **details}}
