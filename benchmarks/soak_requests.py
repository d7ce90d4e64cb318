"""The requests of the soak test, and what counts as the same answer."""

import json
import random
from collections import defaultdict
from typing import Any, NamedTuple

import httpx

Json = dict[str, Any]
Answer = dict[int, list[Any]]  # each choice's text, its finish reason, and then its logprobs

CONTEXT = 512
_CHAT, _COMPLETION = "/v1/chat/completions", "/v1/completions"
_WORDS = "the a wheel foot lever turns cloth needle slowly and of under 机器 naïve 12 , .".split()  # noqa: SIM905
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "count": {"type": "integer"}},
    "required": ["name", "count"],
}


class Request(NamedTuple):
    path: str
    body: Json


class BadRequest(NamedTuple):
    path: str
    content: bytes
    status: int


class NoAnswerError(Exception):
    pass


BAD_REQUESTS = (
    BadRequest(_COMPLETION, b'{"prompt": "a', 400),
    BadRequest(_COMPLETION, b"[" * 100_000, 400),
    BadRequest(_COMPLETION, b'{"prompt": "a", "temperature": -1}', 400),
    BadRequest(_COMPLETION, b'{"prompt": [99999999], "stream": true}', 400),
    BadRequest(_COMPLETION, b'{"prompt": "%b"}' % (b"word " * 2 * CONTEXT), 400),
    BadRequest(_COMPLETION, b'{"prompt": "a", "model": "other"}', 404),
    BadRequest(_CHAT, b'{"messages": "\xff"}', 400),
    BadRequest(_CHAT, b'{"messages": []}', 400),
)


def valid_requests(count: int, rng: random.Random) -> list[Request]:
    def text(most: int) -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))

    prefixes = ["", *(text(120) for _ in range(4))]
    requests = []
    for _ in range(count):
        prompt = f"{rng.choice(prefixes)} {text(60)}"
        body: Json = {
            "max_tokens": rng.choice((1, 8, 16, 32, 32, 96)),
            "temperature": rng.choice((0, 0.7, 1.2)),
            "seed": rng.getrandbits(32),
            "stream": rng.random() < 0.5,
            **rng.choice(({}, {}, {"n": 3}, {"top_p": 0.8, "top_k": 50}, {"frequency_penalty": 1})),
        }
        kind = rng.choices(("chat", "schema", "text", "stop", "echo"), (4, 1, 3, 1, 1))[0]
        if kind in ("chat", "schema"):
            body |= {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
        else:
            body |= {"prompt": prompt, "logprobs": 1, "echo": kind == "echo"}
        if kind == "schema":
            schema = {"name": "item", "schema": _SCHEMA}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if kind == "stop":
            body["stop"] = ["ing", "ed"]
        requests.append(Request(_CHAT if "messages" in body else _COMPLETION, body))
    return requests


async def ask(client: httpx.AsyncClient, request: Request) -> Answer:
    response = await client.post(request.path, json=request.body)
    if response.status_code != 200:
        raise NoAnswerError(f"{response.status_code} {response.text}")
    parts = _events(response.text) if request.body["stream"] else [response.json()]
    answer: Answer = defaultdict(lambda: ["", None])
    for part in parts:
        if "error" in part:
            raise NoAnswerError(part["error"]["message"])
        for choice in part["choices"]:
            entry, scores = answer[choice["index"]], choice.get("logprobs") or {}
            message = choice.get("message") or choice.get("delta") or {}
            entry[0] += choice.get("text") or message.get("content") or ""
            entry[1] = choice["finish_reason"] or entry[1]
            entry += scores.get("token_logprobs") or scores.get("content") or []
    return dict(answer)


def _events(stream: str) -> list[Json]:
    data = [line[len("data: ") :] for line in stream.split("\n") if line.startswith("data: ")]
    if data[-1:] != ["[DONE]"]:
        raise NoAnswerError("the stream ended without [DONE]")
    return [json.loads(event) for event in data[:-1]]
