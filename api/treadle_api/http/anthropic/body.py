"""A request for a message, as a chat."""

# ruff: noqa: RUF012 (pydantic copies a default for each object)

from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from treadle import InvalidRequestError, SamplingParams
from treadle.text.chat import Chat
from treadle.text.frontend import Options
from treadle_api.http.anthropic.messages import Message, Text, system_messages
from treadle_api.http.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Effort,
    Mode,
    ToolName,
    new_chat,
    prefill_arguments,
    tool_arguments,
)
from treadle_api.http.fields import (
    Count,
    Items,
    Json,
    Object,
    RequestBody,
    SwitchedOff,
    Unused,
)
from treadle_api.settings import ServerSettings

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Tool(Object):
    # The model is shown every tool, also one whose loading could wait.
    ignored = frozenset({"type", "cache_control", "eager_input_streaming", "defer_loading"})
    switched_off: ClassVar[SwitchedOff] = {"allowed_callers": (["direct"],)}
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def for_template(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        given = {name: value for name, value in function.items() if value is not None}
        return {"type": "function", "function": given}


def _kind(tool: object) -> str:
    """Tools of other types are run by Anthropic, or have schemas that only its models know."""
    if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
        return "<own>" if "input_schema" in tool else "<other>"
    return "<own>"


_AnyTool = Annotated[
    Annotated[_Tool, Tag("<own>")] | Annotated[Unused, Tag("<other>")], Discriminator(_kind)
]


class _ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Object):
    ignored = frozenset({"display"})  # a thought is always sent whole, so that it can come back
    type: str = "disabled"
    budget_tokens: Count | None = None


class _Format(Object):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(Object):
    effort: Effort | None = None
    format: _Format | None = None


class CountBody(RequestBody):
    """Everything that shapes the prompt."""

    ignored = frozenset({"metadata", "cache_control", "service_tier", "speed", "inference_geo"})
    switched_off: ClassVar[SwitchedOff] = {
        "mcp_servers": ([],),
        **dict.fromkeys(("compaction", "container", "resumption", "thread"), ()),
    }
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[Text] = ""
    tools: Annotated[Items[_AnyTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older name of output_config.format

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def chat(self, settings: ServerSettings) -> Chat:
        messages = system_messages(self.system)
        for index, message in enumerate(self.messages):
            messages += message.for_template(f"messages[{index}]")
        return new_chat(
            settings,
            messages=messages,
            **prefill_arguments(messages),
            thinking=self.thinks,
            reasoning_effort=self.output_config.effort,
            **self._tool_arguments(),
        )

    def _tool_arguments(self) -> Json:
        tools = [tool.for_template() for tool in self.tools if isinstance(tool, _Tool)]
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            message = 'tool_choice takes a name if its type is "tool", and only then.'
            raise InvalidRequestError(message, "tool_choice")
        parallel = not (choice.name or choice.disable_parallel_tool_use)
        names = [choice.name] if choice.name else None
        return tool_arguments(tools, _MODES[choice.type], names, parallel)

    def options(self, settings: ServerSettings) -> Options:
        return Options(shape_field="output_config.format", strict_requests=settings.strict_requests)


class MessagesBody(CountBody):
    max_tokens: Count | None = None
    stream: bool = False
    stop_sequences: Items[str] = []
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    @property
    def may_need_grammar(self) -> bool:
        return bool(self.tools or self.output_config.format or self.output_format)

    def params(self) -> SamplingParams:
        format = self.output_config.format or self.output_format
        return SamplingParams(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            thinking_token_budget=self.thinking.budget_tokens,
            json_schema=format.schema_ if format else None,
        )
