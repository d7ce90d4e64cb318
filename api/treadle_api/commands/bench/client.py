"""A streaming client for /v1/completions.

It often shares its cores with the server, so while a reply streams it only notes the time of each
line. That is also why it uses http.client, which does far less per chunk than httpx.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from treadle import TreadleError
from treadle_api.commands.bench.results import Timing
from treadle_api.commands.bench.workloads import SAMPLING

_CONNECT_SECONDS = 10
# A large model on a small CPU can take many minutes to reach its first token.
_SILENCE_SECONDS = 3600


class Client:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self._url = url
        try:
            self._address = urlsplit(url)
            valid = self._address.hostname and self._address.port != 0
        except ValueError:
            valid = False
        if not valid or self._address.scheme not in ("http", "https"):
            raise TreadleError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
        self._root = self._address.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        card: dict[str, Any] = {"id": model} if model else self._first_model()
        self.model: str = card["id"]
        self.context: int | None = card.get("max_model_len")

    def complete(
        self, prompt: list[int], max_tokens: int, keep_reading: Callable[[], bool] = lambda: True
    ) -> Timing:
        """Time one request. It is dropped once `keep_reading`, asked after each chunk, says no."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **SAMPLING,
        }
        encoded = json.dumps(body).encode()
        lines = []
        dropped = False
        sent = time.perf_counter()
        with self._request("POST", "/completions", encoded) as response:
            for line in response:
                if line.startswith((b"data:", b"error:")):
                    lines.append((time.perf_counter(), line))
                    if dropped := not keep_reading():
                        break
        chunks, usage = _read_events(lines)
        if not dropped:
            _check_usage(usage, len(prompt), max_tokens)
        # Some servers give the finish reason a chunk of its own, after the last token.
        return Timing(sent, chunks[:max_tokens])

    def _first_model(self) -> dict[str, Any]:
        with self._request("GET", "/models") as response:
            listing = response.read()
        try:
            card = json.loads(listing)["data"][0]
            return {"id": card["id"], "max_model_len": card.get("max_model_len")}
        except (ValueError, LookupError, TypeError):
            raise TreadleError(f"{self._url} lists no model: name one with --model") from None

    @contextmanager
    def _request(self, method: str, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        kind = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
        try:
            with closing(kind(self._address.netloc, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(_SILENCE_SECONDS)
                connection.request(method, self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        reason = _error_message(response.read()) or response.reason
                        where = f"{method} {self._root}{path}"
                        raise TreadleError(f"HTTP {response.status} from {where}: {reason}")
                    yield response
        except (OSError, HTTPException) as error:
            reason = getattr(error, "strerror", None) or repr(error)
            raise TreadleError(f"the connection to {self._url} failed: {reason}") from None


def _read_events(lines: list[tuple[float, bytes]]) -> tuple[list[float], dict[str, int] | None]:
    chunks, usage = [], None
    for arrival, line in lines:
        field, _, payload = line.partition(b":")
        if payload.strip() == b"[DONE]":
            continue
        event = _json_object(payload)
        if field == b"error" or event is None or event.get("error"):
            raise TreadleError(f"the stream failed: {_error_message(payload)}")
        if event.get("choices"):
            chunks.append(arrival)
        usage = event.get("usage") or usage
    if not chunks:
        raise TreadleError("the server streamed no tokens")
    return chunks, usage


def _check_usage(usage: dict[str, int] | None, input_tokens: int, output_tokens: int) -> None:
    if usage is None:
        raise TreadleError("the stream ended without its usage, so its tokens cannot be counted")
    counted = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if counted != (input_tokens, output_tokens):
        raise TreadleError(
            f"asked for {input_tokens} tokens in and {output_tokens} out, but the server counted "
            f"{counted[0]} and {counted[1]}: its context is too short, or it lacks ignore_eos"
        )


def _error_message(body: bytes) -> str:
    error = _json_object(body) or {}
    error = error.get("error", error)
    message = error.get("message") if isinstance(error, dict) else error
    return " ".join(str(message or body.decode(errors="replace")).split())[:300]


def _json_object(text: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text.decode(errors="replace"))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
