"""Messages and tools, and the forms in which chat templates take them."""

# ruff: noqa: RUF012 (pydantic copies a default for each object)

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from treadle import InvalidRequestError
from treadle.text.markup.parser import TOOL_NAME
from treadle_api.http.reading import Items, Json, Object

MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
Mode = Literal["none", "auto", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]
_TEXT_TYPES = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")
_ROLES = {"developer": "system", "function": "tool"}


def _only_text(kind: str) -> str:
    if kind not in _TEXT_TYPES:
        raise ValueError(f"The model takes only text, and not {kind[:40]!r}")
    return kind


class TextPart(Object):
    ignored = frozenset(
        {"prompt_cache_breakpoint", "cache_control", "annotations", "logprobs", "parsed", "id"}
    )
    type: Annotated[str, AfterValidator(_only_text)]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = str | Items[TextPart]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class FunctionCall(Object):
    ignored = frozenset({"parsed_arguments"})
    name: str
    arguments: str | Json

    def for_template(self, call_id: str | None) -> Json:
        arguments: object = self.arguments
        try:  # templates write an object as JSON, and would quote a string again
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = self.arguments
        call = {"type": "function", "function": {"name": self.name, "arguments": arguments}}
        return {"id": call_id, **call} if call_id else call


class ToolCall(Object):
    ignored = frozenset({"index"})
    type: Literal["function"] = "function"
    id: str | None = None
    function: FunctionCall


class Message(Object):
    ignored = frozenset({"annotations", "parsed"})
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None

    def for_template(self, field: str) -> Json:
        if self.content is None and self.role not in ("assistant", "function"):
            raise InvalidRequestError(f"{field}.content is missing. Add it.", f"{field}.content")
        calls = [call.function.for_template(call.id) for call in self.tool_calls]
        calls += [self.function_call.for_template(None)] if self.function_call else []
        if calls and self.role != "assistant":
            raise InvalidRequestError(f"{field} has calls, so its role must be assistant.", field)
        reasoning = self.reasoning_content or self.reasoning
        others = {
            "name": self.name,
            "reasoning_content": reasoning,
            "reasoning": reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": _ROLES.get(self.role, self.role),
            "content": "\n".join(filter(None, [text_of(self.content or ""), self.refusal])),
            **{name: value for name, value in others.items() if value},
        }


class Function(Object):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if not TOOL_NAME.fullmatch(self.name):
            raise ValueError("Its name may have only letters, digits and _ - . : /")
        return self


class Tool(Object):
    ignored = frozenset({"cache_control"})
    type: Literal["function"]
    function: Function
    _sent: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, check: ValidatorFunctionWrapHandler) -> Self:
        tool: Self = check(data)
        tool._sent = data
        return tool

    def for_template(self) -> Json:
        """Templates print it, so the order of its keys matters."""
        return {name: self._sent[name] for name in self._sent if name in ("type", "function")}


def tool_arguments(
    tools: Sequence[Json], mode: Mode, allowed: Sequence[str] | None, parallel: bool
) -> Json:
    """For a Chat."""
    names = [tool["function"]["name"] for tool in tools]
    if len(set(names)) < len(names):
        raise InvalidRequestError("Two tools have the same name. Rename one.", "tools")
    if unknown := set(allowed or ()) - set(names):
        raise InvalidRequestError(
            f"tool_choice names {min(unknown)!r}, which is not in tools. Add it.", "tool_choice"
        )
    names = [] if mode == "none" else names if allowed is None else list(allowed)
    if mode == "required" and not names:
        raise InvalidRequestError("tool_choice needs a tool to call. Add one.", "tool_choice")
    return {
        "tools": tools,
        "callable_tools": frozenset(names),
        "must_call": mode == "required",
        "one_call": not parallel,
    }
