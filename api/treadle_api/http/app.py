"""The application: its routes, and what every request passes through."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from treadle import TreadleError
from treadle_api.http.access import RequireKey
from treadle_api.http.delivery import json_response
from treadle_api.http.errors import error_reply
from treadle_api.http.routes import api_routes
from treadle_api.http.service import Service


def create_app(service: Service) -> Starlette:
    async def health(request: Request) -> Response:
        service.ready_frontend()
        return json_response({"status": "ready"})

    keys = service.settings.api_keys
    failures = (TreadleError, HTTPException, ClientDisconnect, Exception)
    return Starlette(
        routes=[Route("/health", health), *api_routes(service)],
        middleware=[Middleware(RequireKey, keys[0])] if keys else [],
        exception_handlers=dict.fromkeys(failures, _report),
    )


async def _report(request: Request, error: Exception) -> Response:
    status, body = error_reply(error)
    return json_response(body, status)
