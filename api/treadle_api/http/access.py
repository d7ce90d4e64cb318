"""The API key."""

import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from treadle_api.http.delivery import json_response
from treadle_api.http.errors import StatusError, error_reply

_OPEN_PATHS = ("/health",)
_REFUSAL = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.strip().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS or self._has_key(scope):
            return await self._app(scope, receive, send)
        status, body = error_reply(StatusError(401, _REFUSAL, "invalid_api_key"))
        response = json_response(body, status)
        response.headers["www-authenticate"] = "Bearer"
        return await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(key.strip(), self._key)
