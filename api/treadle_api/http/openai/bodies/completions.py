"""The bodies of /v1/completions, /v1/chat/completions, /tokenize and /detokenize."""

# ruff: noqa: RUF012 (pydantic copies a default for each object)

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from treadle import InvalidRequestError, SamplingParams
from treadle.text.chat import Chat
from treadle.text.frontend import MAX_TEXT_TOKENS
from treadle_api.http.openai.bodies.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Effort,
    Message,
    Mode,
    Tool,
    ToolName,
    tool_arguments,
)
from treadle_api.http.openai.bodies.sampling import (
    Addressed,
    Body,
    Count,
    ResponseFormat,
    check_logprobs,
)
from treadle_api.http.reading import Items, Json, Object, SwitchedOff
from treadle_api.settings import ServerSettings

_MAX_REPLIES = 1024
_Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class ChoicesBody(Body):
    n: int = 1
    best_of: int = 1
    response_format: ResponseFormat | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def _format(self) -> tuple[str, Json | None]:
        format = self.response_format
        return "response_format", format.wanted_schema() if format else None

    def _params(self, **others: Any) -> SamplingParams:
        if self.best_of not in (1, self.n):
            raise InvalidRequestError("best_of must equal n. Leave it out.", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            field = "prompt_logprobs"
            raise InvalidRequestError(f"{field} cannot be streamed. Leave out stream.", field)
        return super()._params(n=self.n, **others)


class CompletionBody(ChoicesBody):
    switched_off: ClassVar[SwitchedOff] = {
        **Body.switched_off,
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
    }
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: Count | None = None

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        if len(self.prompt) * self.n > _MAX_REPLIES:
            raise InvalidRequestError(
                f"prompt asks for {len(self.prompt) * self.n} replies in all, and a request gets "
                f"up to {_MAX_REPLIES}. Split it.",
                "prompt",
            )
        return self.prompt

    def params(self, most_logprobs: int) -> SamplingParams:
        check_logprobs(most_logprobs, logprobs=self.logprobs, prompt_logprobs=self.prompt_logprobs)
        wanted = (self.logprobs if self.echo else None, self.prompt_logprobs)
        return self._params(
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
        )


class _Name(Object):
    name: ToolName


class _NamedChoice(Object):
    type: Literal["function"]
    function: _Name


class _AllowedTools(Object):
    mode: Literal["auto", "required"]
    tools: Items[_NamedChoice]


class _AllowedChoice(Object):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _Conversation(Object):
    """What shapes a chat's prompt, besides its messages."""

    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: Items[Json] = []
    reasoning_effort: Effort | None = None

    def _chat(self, messages: list[Message], **others: Any) -> Chat:
        adds_prompt = self.add_generation_prompt
        return Chat(
            messages=[m.for_template(f"messages[{index}]") for index, m in enumerate(messages)],
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=(
                not self.continue_final_message if adds_prompt is None else adds_prompt
            ),
            continue_final_message=self.continue_final_message,
            documents=self.documents,
            reasoning_effort=self.reasoning_effort,
            **others,
        )


class ChatBody(ChoicesBody, _Conversation):
    switched_off: ClassVar[SwitchedOff] = {
        **Body.switched_off,
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "suffix": ("",),
        "verbosity": ("medium",),
    }
    messages: _Messages
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Mode | _NamedChoice | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def may_need_grammar(self) -> bool:
        return bool(self.tools) or super().may_need_grammar

    def params(self, most_logprobs: int) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        check_logprobs(
            most_logprobs, top_logprobs=self.top_logprobs, prompt_logprobs=self.prompt_logprobs
        )
        limit = self.max_completion_tokens
        return self._params(
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )

    def chat(self, settings: ServerSettings) -> Chat:
        tools, parallel = [tool.for_template() for tool in self.tools], self.parallel_tool_calls
        match self.tool_choice:
            case _NamedChoice(function=function):
                calling = tool_arguments(tools, "required", [function.name], parallel=False)
            case _AllowedChoice(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                calling = tool_arguments(tools, allowed.mode, names, parallel)
            case mode:
                calling = tool_arguments(tools, mode, None, parallel)
        return self._chat(
            self.messages,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            **calling,
        )


class TokenizeBody(Addressed, _Conversation):
    prompt: str | None = None
    messages: _Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def text_or_chat(self) -> str | Chat:
        if self.messages and self.prompt is None:
            return self._chat(self.messages, tools=[tool.for_template() for tool in self.tools])
        if self.messages or self.prompt is None:
            raise InvalidRequestError("Send either prompt or messages.", "prompt")
        if strays := self.model_fields_set & _Conversation.model_fields.keys():
            raise InvalidRequestError(f"{min(strays)} needs messages. Leave it out.", min(strays))
        return self.prompt


class DetokenizeBody(Addressed):
    tokens: Annotated[Items[int], Field(max_length=MAX_TEXT_TOKENS)]
