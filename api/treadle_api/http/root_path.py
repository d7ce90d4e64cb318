"""Serving under a prefix, behind a proxy that may or may not strip it."""

from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """Passes every request on as if the proxy had kept the prefix, so that redirects keep it."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._prefix = f"/{prefix.strip('/')}"
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if self._has_prefix(scope) else self._prefix + scope["path"]
        await self._app({**scope, "path": path, "root_path": self._prefix}, receive, send)

    def _has_prefix(self, scope: Scope) -> bool:
        # With the prefix /v1, the path /v1/models has been stripped already.
        return f"{scope['path']}/".startswith(f"{self._prefix}/") and all(
            route.matches(scope)[0] == Match.NONE for route in self._routes
        )


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
