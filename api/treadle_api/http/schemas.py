"""Request bodies. A field that is not understood is refused, since ignoring it could mislead."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from treadle import InvalidRequestError, SamplingParams

# These never change a reply.
_IGNORED = {"metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"}
# These features do not exist here, so only the values that leave them off are accepted.
_SWITCHED_OFF: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "annotations": ([],),
}
_SAMPLING_FIELDS = {
    *("n", "seed", "temperature", "top_k", "top_p", "min_p", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "stop", "stop_token_ids"),
}
_LogprobCount = Annotated[int, Field(ge=0, le=20)]
_TokenCount = Annotated[int, Field(ge=0)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if not _is_idle(name, value)}


def _is_idle(name: str, value: object) -> bool:
    if value is None:
        return name != "max_tokens"  # there, null lifts the default limit
    return name in _IGNORED or value in _SWITCHED_OFF.get(name, ())


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(_Object):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], float] = {}
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | list[str] = []
    stop_token_ids: list[int] = []

    def _params(self, **others: Any) -> SamplingParams:
        bias = {int(token): value for token, value in self.logit_bias.items()}
        shared = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        return SamplingParams(logit_bias=bias, **shared, **others)


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: _TokenCount | None = 16
    echo: bool = False
    logprobs: _LogprobCount | None = None

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def params(self) -> SamplingParams:
        return self._params(
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            **({"name": self.name} if self.name else {}),
        }


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: _TokenCount | None = None
    max_completion_tokens: _TokenCount | None = None
    logprobs: bool = False
    top_logprobs: _LogprobCount = 0

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = self.max_completion_tokens
        return self._params(
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


_Body = TypeVar("_Body", bound=Body)


def parse_body(schema: type[_Body], raw: bytes) -> _Body:
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The body is not valid JSON ({error}).") from None
    if not isinstance(data, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest is the one that was meant.
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        missing = problem["type"] == "missing"
        field = _field_name(data, problem["loc"], missing) or None
        if problem["type"] == "extra_forbidden":
            raise InvalidRequestError(f"{field} is not supported. Leave it out.", field) from None
        raise InvalidRequestError(f"{field or 'The body'}: {problem['msg']}.", field) from None


def _field_name(data: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """As in messages[0].content, without the names that pydantic gives a union's alternatives."""
    name = ""
    for step in location:
        if isinstance(data, list) and isinstance(step, int):
            name, data = f"{name}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (missing and step == location[-1])):
            name, data = f"{name}.{step}", data.get(step)
    return name.removeprefix(".")
