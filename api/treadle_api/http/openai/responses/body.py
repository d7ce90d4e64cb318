"""A request for a response, as a chat."""

# ruff: noqa: RUF012 (pydantic copies a default for each object)

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from treadle import InvalidRequestError, SamplingParams
from treadle.text.chat import Chat
from treadle.text.frontend import Options
from treadle_api.http.openai.bodies.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    Effort,
    Function,
    FunctionCall,
    Mode,
    ToolName,
    text_of,
    tool_arguments,
)
from treadle_api.http.openai.bodies.sampling import Body, Count, NamedSchema, check_logprobs
from treadle_api.http.reading import Items, Json, Object, SwitchedOff
from treadle_api.settings import ServerSettings

_BOOKKEEPING = frozenset({"type", "id", "status", "phase"})


class _Message(Object):
    ignored = _BOOKKEEPING
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Reasoning(Object):
    ignored = _BOOKKEEPING
    summary: Content = []
    content: Content = []


class _Call(FunctionCall):
    ignored = _BOOKKEEPING | FunctionCall.ignored
    call_id: str


class _Result(Object):
    ignored = _BOOKKEEPING
    call_id: str
    name: str | None = None
    output: Content


def _kind(item: object) -> str | None:
    return f"<{item.get('type') or 'message'}>" if isinstance(item, dict) else None


_Item = Annotated[
    Annotated[_Message, Tag("<message>")]
    | Annotated[_Reasoning, Tag("<reasoning>")]
    | Annotated[_Call, Tag("<function_call>")]
    | Annotated[_Result, Tag("<function_call_output>")],
    Discriminator(
        _kind,
        custom_error_type="kind",
        custom_error_message="Send a message, reasoning, function_call or function_call_output",
    ),
]


class _ToolType(Object):
    type: Literal["function"]


class _Tool(Function, _ToolType):
    switched_off: ClassVar[SwitchedOff] = {
        "allowed_callers": (["direct"],),
        "async": (False,),
        "defer_loading": (False,),
    }


class _NamedChoice(_ToolType):
    name: ToolName


class _AllowedChoice(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_NamedChoice]


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Object):
    switched_off: ClassVar[SwitchedOff] = {"verbosity": ("medium",)}
    format: _Format = _Format(type="text")


class _ReasoningOptions(Object):
    switched_off: ClassVar[SwitchedOff] = {
        "context": ("auto",),
        "generate_summary": ("auto",),
        "mode": ("standard",),
        "summary": ("auto",),
    }
    effort: Effort | None = None


class ResponsesBody(Body):
    switched_off: ClassVar[SwitchedOff] = {
        **Body.switched_off,
        "background": (False,),
        "context_management": ([],),
    }
    input: str | Annotated[Items[_Item], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    # The others belong to tools and stores that do not exist here, so they add nothing.
    include: Items[str] = []
    top_logprobs: Count = 0
    tools: Annotated[Items[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Mode | _NamedChoice | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: Count | None = None  # of built-in tools, which there are none of
    text: _Text = _Text()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: Json = {}
    previous_response_id: str | None = None
    conversation: str | Json | None = None

    @property
    def may_need_grammar(self) -> bool:
        return bool(self.tools) or super().may_need_grammar

    def _format(self) -> tuple[str, Json | None]:
        format = self.text.format
        if format.type != "json_schema" and "schema_" in format.model_fields_set:
            message = 'text.format has a schema, so its type must be "json_schema".'
            raise InvalidRequestError(message, "text.format")
        return "text.format", None if format.type == "text" else format.schema_

    def params(self, most_logprobs: int) -> SamplingParams:
        check_logprobs(most_logprobs, top_logprobs=self.top_logprobs)
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if is_scored else None
        return self._params(max_tokens=self.max_output_tokens, logprobs=logprobs)

    def chat(self, settings: ServerSettings) -> Chat:
        for field in self.model_fields_set & {"previous_response_id", "conversation"}:
            raise InvalidRequestError(
                f"{field} needs stored responses, and none is kept. Send them all as input.", field
            )
        functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in self.tools)
        tools = [{"type": "function", "function": function} for function in functions]
        match self.tool_choice:
            case _NamedChoice(name=name):
                calling = tool_arguments(tools, "required", [name], parallel=False)
            case _AllowedChoice(mode=mode, tools=allowed):
                names = [tool.name for tool in allowed]
                calling = tool_arguments(tools, mode, names, self.parallel_tool_calls)
            case other:
                calling = tool_arguments(tools, other, None, self.parallel_tool_calls)
        return Chat(
            messages=self._messages(),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            **calling,
        )

    def options(self) -> Options:
        return replace(super().options(), prompt_field="input")

    def echo(self) -> Json:
        """The settings that a response repeats."""
        format, choice = self.text.format, self.tool_choice
        is_schema = format.type == "json_schema"
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": self.reasoning.model_dump(),
            "text": {
                "format": format.model_dump(by_alias=True, include=None if is_schema else {"type"})
            },
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "tools": [tool.model_dump() for tool in self.tools],
            "top_logprobs": self.top_logprobs,
            "truncation": self.truncation,
        }

    def _messages(self) -> list[Json]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            _add_item(messages, item)
        return messages


def _add_item(messages: list[Json], item: _Message | _Reasoning | _Call | _Result) -> None:
    """A template wants one turn's reasoning, text and calls in one message."""
    if isinstance(item, _Result):
        result = {"role": "tool", "content": text_of(item.output), "tool_call_id": item.call_id}
        return messages.append(result | ({"name": item.name} if item.name else {}))
    if isinstance(item, _Message) and item.role != "assistant":
        role = "system" if item.role == "developer" else item.role
        return messages.append({"role": role, "content": text_of(item.content)})

    turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    follows_text = isinstance(item, _Message) and turn is not None and turn["content"]
    if turn is None or follows_text or isinstance(item, _Reasoning):
        messages.append(turn := {"role": "assistant", "content": ""})
    if isinstance(item, _Reasoning):
        turn["reasoning_content"] = turn["reasoning"] = text_of(item.content or item.summary)
    elif isinstance(item, _Call):
        turn.setdefault("tool_calls", []).append(item.for_template(item.call_id))
    else:
        turn["content"] = text_of(item.content)
    return None
