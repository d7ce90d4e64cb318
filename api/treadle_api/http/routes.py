"""The routes of the API."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from treadle.text.reply import Piece
from treadle_api.http.delivery import json_response
from treadle_api.http.formats import ChatFormat, CompletionFormat, Json, echo_prompt
from treadle_api.http.generation import Generation
from treadle_api.http.schemas import ChatBody, CompletionBody, parse_body
from treadle_api.http.service import Service


def api_routes(service: Service) -> list[Route]:
    routes = _Routes(service)
    return [
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
        Route("/v1/chat/completions", routes.chat, methods=["POST"]),
        Route("/v1/completions", routes.complete, methods=["POST"]),
    ]


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request) -> Response:
        self._service.check_model(request.path_params["name"])
        return json_response(self._model_card())

    # Parsing and tokenizing take a thread, so that a long prompt does not pause other streams.
    async def chat(self, request: Request) -> Response:
        return await asyncio.to_thread(self._prepare_chat, await request.body())

    async def complete(self, request: Request) -> Response:
        return await asyncio.to_thread(self._prepare_completion, await request.body())

    def _model_card(self) -> Json:
        return {
            "id": self._service.model_name,
            "object": "model",
            "created": self._service.created,
            "owned_by": "treadle",
            "max_model_len": self._service.ready_frontend().limits.max_model_len,
        }

    def _prepare_chat(self, raw: bytes) -> Generation:
        body, frontend = parse_body(ChatBody, raw), self._service.ready_frontend()
        self._service.check_model(body.model)
        params, tokenizer = body.params(), frontend.tokenizer
        prompt = tokenizer.encode_chat([message.for_template() for message in body.messages])
        replies = frontend.prepare(prompt, params, is_chat=True)
        return Generation(self._service, body, replies, ChatFormat(tokenizer, body.logprobs))

    def _prepare_completion(self, raw: bytes) -> Generation:
        body, frontend = parse_body(CompletionBody, raw), self._service.ready_frontend()
        self._service.check_model(body.model)
        params, tokenizer = body.params(), frontend.tokenizer
        replies, echoes = [], []
        for prompt in body.prompts():
            choices = frontend.prepare(prompt, params)
            replies += choices
            echoes += [
                echo_prompt(tokenizer, prompt, choices[0]) if body.echo else Piece()
            ] * body.n
        format = CompletionFormat(tokenizer, body.logprobs is not None, echoes)
        return Generation(self._service, body, replies, format)
