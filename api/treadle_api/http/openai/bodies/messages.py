"""Messages and tools, and the forms in which chat templates take them."""

# ruff: noqa: RUF012 (pydantic copies a default for each object)

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field, Tag

from treadle import InvalidRequestError
from treadle_api.http.conversation import FunctionTool, ToolName, function_call, only_text
from treadle_api.http.fields import Items, Json, Object, SwitchedOff, by_type

_TEXT_TYPES = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")


class TextPart(Object):
    ignored = frozenset(
        {"prompt_cache_breakpoint", "cache_control", "annotations", "logprobs", "parsed", "id"}
    )
    type: Annotated[str, only_text(*_TEXT_TYPES)]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = str | Items[TextPart]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class FunctionCall(Object):
    ignored = frozenset({"parsed_arguments"})
    name: str
    arguments: str | Json

    def for_template(self, call_id: str | None) -> Json:
        return function_call(self.name, self.arguments, call_id)


class CustomCall(Object):
    name: str
    input: str

    def for_template(self, call_id: str | None) -> Json:
        call = {"type": "custom", "custom": {"name": self.name, "input": self.input}}
        return {"id": call_id, **call} if call_id else call


class _ToolCall(Object):
    ignored = frozenset({"index", "type"})
    id: str | None = None
    function: FunctionCall

    def for_template(self) -> Json:
        return self.function.for_template(self.id)


class _CustomToolCall(Object):
    ignored = _ToolCall.ignored
    id: str | None = None
    custom: CustomCall

    def for_template(self) -> Json:
        return self.custom.for_template(self.id)


_AnyCall = Annotated[
    Annotated[_ToolCall, Tag("<function>")] | Annotated[_CustomToolCall, Tag("<custom>")],
    by_type("function", "custom", default="function"),
]


class Message(Object):
    ignored = frozenset({"annotations", "parsed"})
    switched_off: ClassVar[SwitchedOff] = {"audio": (), "images": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[_AnyCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None

    def for_template(self, field: str) -> Json:
        if self.content is None and self.role not in ("assistant", "function"):
            raise InvalidRequestError(f"{field}.content is missing. Add it.", f"{field}.content")
        calls = [call.for_template() for call in self.tool_calls]
        calls += [self.function_call.for_template(None)] if self.function_call else []
        if calls and self.role != "assistant":
            raise InvalidRequestError(f"{field} has calls, so its role must be assistant.", field)
        others = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "tool" if self.role == "function" else self.role,
            "content": "\n".join(filter(None, [text_of(self.content or ""), self.refusal])),
            **{name: value for name, value in others.items() if value},
        }


class Grammar(Object):
    syntax: Literal["lark", "regex"]
    definition: str


class TextFormat(Object):
    type: Literal["text"]


class _GrammarFormat(Object):
    type: Literal["grammar"]
    grammar: Grammar


class _Custom(Object):
    name: ToolName
    description: str | None = None
    format: TextFormat | _GrammarFormat | None = None


class _CustomTool(Object):
    """One whose input is free text, or text that follows a grammar."""

    type: Literal["custom"]
    custom: _Custom

    def for_template(self) -> Json:
        return self.model_dump(exclude_none=True)


Tool = Annotated[
    Annotated[FunctionTool, Tag("<function>")] | Annotated[_CustomTool, Tag("<custom>")],
    by_type("function", "custom", default="function"),
]
