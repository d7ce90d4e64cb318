"""The application: its routes, and what every request passes through."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle import TreadleError
from treadle_api.http.access import Drain, RequireKey
from treadle_api.http.delivery import error_response
from treadle_api.http.monitoring import monitoring_routes
from treadle_api.http.openai.routes import api_routes
from treadle_api.http.page import page_routes
from treadle_api.http.request_log import RequestLog
from treadle_api.http.root_path import RootPath
from treadle_api.http.service import Service
from treadle_api.http.uploads import LimitUploads


def create_app(service: Service) -> ASGIApp:
    settings = service.settings
    routes = [*api_routes(service), *monitoring_routes(service), *page_routes()]
    guards = [Middleware(RequireKey, settings.api_keys)] if settings.api_keys else []
    failures = (TreadleError, HTTPException, ClientDisconnect, Exception)
    routed = Starlette(
        routes=routes,
        middleware=[*guards, Middleware(Drain, service)],
        exception_handlers=dict.fromkeys(failures, _report),
    )
    # These go around Starlette, from the inside out, so that they see its 500s too.
    app: ASGIApp = routed
    if settings.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app = RequestLog(LimitUploads(app, settings.max_body_size), settings.log_requests)
    if settings.root_path.strip("/"):
        app = RootPath(app, settings.root_path, routes)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await (app if scope["type"] == "http" else routed.router)(scope, receive, send)

    return dispatch


async def _report(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error)
