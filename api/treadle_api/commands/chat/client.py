"""Streams chat replies from an OpenAI-compatible server."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx

from treadle import TreadleError
from treadle.errors import describe

# A large model on a small CPU can take many minutes to reach its first token.
_TIMEOUT = httpx.Timeout(None, connect=10)


class Delta(NamedTuple):
    text: str
    reasoning: str
    finish_reason: str | None


class ChatClient:
    def __init__(
        self,
        url: str,
        key: str | None,
        model: str | None,
        settings: Mapping[str, Any],
        is_own: bool,
    ) -> None:
        """A server that `is_own` is on this machine, so it is not reached through a proxy."""
        if not url.startswith(("http://", "https://")):
            raise TreadleError(f"{url!r} is not a URL. Write it like http://127.0.0.1:8000.")
        self._root = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._settings = settings
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT, trust_env=not is_own)
        self.model = model or self._first_model()

    def close(self) -> None:
        self._http.close()

    def stream(self, messages: Sequence[Mapping[str, str]]) -> Generator[Delta]:
        body = {"model": self.model, "messages": messages, "stream": True, **self._settings}
        with self._request("POST", "/chat/completions", body) as response:
            for line in _lines(response):
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                if "error" in (chunk := json.loads(data)):
                    raise TreadleError(_error_message(data))
                for choice in chunk["choices"]:
                    delta = choice["delta"]
                    thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
                    yield Delta(delta.get("content") or "", thought, choice.get("finish_reason"))
        raise TreadleError("The connection ended before the reply did. Ask again.")

    def _first_model(self) -> str:
        with self._request("GET", "/models") as response:
            return str(json.loads(response.read())["data"][0]["id"])

    @contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        content, headers = json.dumps(body) if body else None, {"content-type": "application/json"}
        try:
            with self._http.stream(
                method, self._root + path, content=content, headers=headers
            ) as r:
                if r.status_code == 401:
                    raise TreadleError("The server needs its API key. Give it with --api-key.")
                if r.status_code != 200:
                    raise TreadleError(f"HTTP {r.status_code}: {_error_message(r.read())}")
                yield r
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise TreadleError(
                f"Talking to {self._root} failed ({describe(error)}). "
                "Check that an OpenAI-compatible server runs there."
            ) from None


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own also ends a line at U+2028 and the like, which a reply may hold."""
    pending = b""
    for data in response.iter_bytes():
        *lines, pending = (pending + data).split(b"\n")
        yield from lines


def _error_message(body: bytes) -> str:
    try:
        message = json.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = body.decode(errors="replace")[:300]
    return "".join(char if char.isprintable() else " " for char in str(message))
