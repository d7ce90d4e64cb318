"""The routes of Ollama's protocol."""

import hashlib
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from treadle import __version__
from treadle_api.http.delivery import json_response
from treadle_api.http.fields import Json
from treadle_api.http.intake import Intake
from treadle_api.http.ollama.bodies import Body, ChatBody, GenerateBody, ShowBody
from treadle_api.http.ollama.generation import Generation, chunk
from treadle_api.http.service import Service

# Clients compare this with Ollama's releases to learn what they may send, and refuse a low one.
# Codex needs 0.13.4, the first with Responses, and VS Code's Copilot needs 0.6.4.
_PROTOCOL_VERSION = "0.13.4"
_FAMILY = "treadle"
_NEVER = "9999-12-31T00:00:00Z"


def ollama_routes(service: Service, intake: Intake) -> list[Route]:
    routes = _Routes(service)
    return [
        intake.route("/api/chat", ChatBody, routes.generate),
        intake.route("/api/generate", GenerateBody, routes.generate),
        intake.route("/api/show", ShowBody, routes.show),
        Route("/api/tags", routes.tags),
        Route("/api/ps", routes.ps),
        Route("/api/version", routes.version),
    ]


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = datetime.fromtimestamp(service.created, UTC).isoformat()

    def generate(self, body: Body, request: Request) -> Response:
        if not body.is_empty:
            return Generation(self._service, body, body.prepare(self._service))
        self._service.ready_frontend()
        return json_response(chunk(self._service, body) | {"done": True, "done_reason": "load"})

    def show(self, body: ShowBody, request: Request) -> Response:
        self._service.check_model(body.model or body.name)
        frontend = self._service.ready_frontend()
        abilities = {
            "completion": True,
            "tools": True,
            "thinking": frontend.can_think,
            "insert": frontend.can_infill,
        }
        return json_response(
            {
                "modified_at": self._started,
                "details": self._details(),
                "capabilities": [name for name, is_there in abilities.items() if is_there],
                # Clients look for the context's length under the architecture's name.
                "model_info": {
                    "general.architecture": _FAMILY,
                    "general.basename": self._service.model_name,
                    f"{_FAMILY}.context_length": frontend.limits.max_model_len,
                },
                "modelfile": "",
                "parameters": f"num_ctx {frontend.limits.max_model_len}",
                "template": "",
            }
        )

    async def tags(self, request: Request) -> Response:
        names = self._service.settings.served_model_names
        cards = [self._card(name) | {"modified_at": self._started} for name in names]
        return json_response({"models": cards})

    async def ps(self, request: Request) -> Response:
        context = self._service.ready_frontend().limits.max_model_len
        running = {"expires_at": _NEVER, "size_vram": 0, "context_length": context}
        return json_response({"models": [self._card(self._service.model_name) | running]})

    async def version(self, request: Request) -> Response:
        return json_response({"version": _PROTOCOL_VERSION, "treadle_version": __version__})

    def _card(self, name: str) -> Json:
        tagged = name if ":" in name else f"{name}:latest"
        digest = hashlib.sha256(name.encode()).hexdigest()  # clients use it to tell models apart
        names = {"name": tagged, "model": tagged}
        return {**names, "size": 0, "digest": digest, "details": self._details()}

    def _details(self) -> Json:
        loaded = self._service.engine.description
        return {
            "parent_model": "",
            "format": _FAMILY,
            "family": _FAMILY,
            "families": [_FAMILY],
            "parameter_size": "",
            "quantization_level": loaded.weight_format if loaded else "",
        }
