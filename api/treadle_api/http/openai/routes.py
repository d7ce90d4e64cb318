"""The routes of the API."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from treadle import InvalidRequestError, __version__
from treadle.messages import Job
from treadle.text.frontend import Frontend, Options
from treadle.text.reply import Piece
from treadle_api.http.delivery import json_response
from treadle_api.http.openai.bodies.completions import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from treadle_api.http.openai.bodies.sampling import Addressed, Body
from treadle_api.http.openai.formats import ChatFormat, CompletionFormat, Scores, echo_prompt
from treadle_api.http.openai.generation import Generation
from treadle_api.http.openai.responses.body import ResponsesBody
from treadle_api.http.openai.responses.generation import ResponseGeneration
from treadle_api.http.reading import Json, parse_body
from treadle_api.http.service import Service

_Body = TypeVar("_Body", bound=Addressed)
_LARGE_BODY = 128_000
_MAX_COPIED_BYTES = 32_000_000


def api_routes(service: Service) -> list[Route]:
    routes = _Routes(service)
    posts = {
        "/v1/chat/completions": routes.posted(ChatBody, routes.chat),
        "/v1/completions": routes.posted(CompletionBody, routes.complete),
        "/v1/responses": routes.posted(ResponsesBody, routes.respond),
        "/tokenize": routes.posted(TokenizeBody, routes.tokenize),
        "/detokenize": routes.posted(DetokenizeBody, routes.detokenize),
    }
    return [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
        Route("/version", routes.version),
    ]


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        # Requests are prepared in threads, so that streams do not pause. Those that may take
        # long have their own, so that however many there are, the rest do not queue behind them.
        self._quick = ThreadPoolExecutor(4, "quick")
        self._large = ThreadPoolExecutor(2, "large")
        self._constrained = ThreadPoolExecutor(8, "constrained")

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    async def models(self, request: Request) -> Response:
        cards = [self._model_card(name) for name in self._service.settings.served_model_names]
        return json_response({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        self._service.check_model(name := request.path_params["name"])
        return json_response(self._model_card(name or self._service.model_name))

    def _model_card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._service.created,
            "owned_by": "treadle",
            "max_model_len": self._service.ready_frontend().limits.max_model_len,
        }

    def posted(
        self, schema: type[_Body], answer: Callable[[_Body, Frontend], Response]
    ) -> Callable[[Request], Awaitable[Response]]:
        def read(raw: bytes) -> Response | _Body:
            body = parse_body(schema, raw)
            self._service.check_model(body.model)
            is_slow = len(raw) <= _LARGE_BODY and isinstance(body, Body) and body.may_need_grammar
            return body if is_slow else finish(body)

        def finish(body: _Body) -> Response:
            return answer(body, self._service.ready_frontend())

        async def endpoint(request: Request) -> Response:
            raw, run = await request.body(), asyncio.get_running_loop().run_in_executor
            result = await run(self._large if len(raw) > _LARGE_BODY else self._quick, read, raw)
            if isinstance(result, Response):
                return result
            return await run(self._constrained, finish, result)

        return endpoint

    def chat(self, body: ChatBody, frontend: Frontend) -> Response:
        chat, params = body.chat(self._settings), body.params(self._settings.max_logprobs)
        replies = frontend.prepare_chat(chat, params, body.options())
        _check_copies(replies[0].job, body.n)
        scores = Scores(frontend.tokenizer, body.return_tokens_as_token_ids)
        return Generation(self._service, body, replies, ChatFormat(body, replies, scores))

    def complete(self, body: CompletionBody, frontend: Frontend) -> Response:
        params, options = body.params(self._settings.max_logprobs), body.options()
        prompts, replies, echoes = body.prompts(), [], []
        for prompt in prompts:
            choices = frontend.prepare(prompt, params, options)
            _check_copies(choices[0].job, len(prompts) * body.n)
            replies += choices
            tokens = choices[0].job.prompt
            whole = tokens if options.truncate_prompt_tokens else prompt
            echo = echo_prompt(frontend.tokenizer, whole, tokens) if body.echo else Piece()
            echoes += [echo] * body.n
        scores = Scores(frontend.tokenizer, body.return_tokens_as_token_ids)
        format = CompletionFormat(body, replies, scores, echoes)
        return Generation(self._service, body, replies, format)

    def respond(self, body: ResponsesBody, frontend: Frontend) -> Response:
        chat, params = body.chat(self._settings), body.params(self._settings.max_logprobs)
        [reply] = frontend.prepare_chat(chat, params, body.options())
        return ResponseGeneration(self._service, body, reply, Scores(frontend.tokenizer))

    def tokenize(self, body: TokenizeBody, frontend: Frontend) -> Response:
        source, options = body.text_or_chat(), Options(add_special_tokens=body.add_special_tokens)
        if isinstance(source, str):
            tokens = frontend.encode(source, options)
        else:
            _, tokens = frontend.encode_chat(source, options)
        names = list(map(frontend.tokenizer.token_name, tokens)) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": frontend.limits.max_model_len}
        return json_response({**sizes, "tokens": tokens, "token_strs": names})

    def detokenize(self, body: DetokenizeBody, frontend: Frontend) -> Response:
        frontend.check_ids(body.tokens, "tokens")
        return json_response({"prompt": frontend.tokenizer.decode(body.tokens)})


def _check_copies(job: Job, count: int) -> None:
    """The engine is sent a copy of these for each reply."""
    size = len(job.grammar or "") + 16 * (len(job.logit_bias) + len(job.end_tokens))
    if size * count > _MAX_COPIED_BYTES:
        raise InvalidRequestError(
            f"The schema, logit_bias or stop_token_ids is too large for {count} replies at once. "
            "Lower n, or send fewer prompts.",
            "n",
        )
