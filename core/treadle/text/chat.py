"""From a conversation to its prompt, and to what its reply may hold."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import InvalidRequestError
from treadle.text.markup.formats import PLAIN, find_call_format, find_thinking
from treadle.text.markup.parser import Markup
from treadle.text.structured.checking import cannot_enforce
from treadle.text.structured.grammar import Rules
from treadle.text.structured.shapes import Shape, json_shape
from treadle.text.tokenizer import Tokenizer

_ANY_OBJECT: Mapping[str, Any] = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Sequence[Mapping[str, str]] = ()
    reasoning_effort: str | None = None
    thinking: bool | None = None  # None leaves it to reasoning_effort, or to the template
    reasoning_parser: str = "auto"
    tools: Sequence[Mapping[str, Any]] = ()  # in the form of OpenAI's chat completions
    callable_tools: Collection[str] = ()  # those that tool_choice leaves
    must_call: bool = False
    one_call: bool = False
    tool_call_parser: str = "auto"


def template_arguments(chat: Chat, tokenizer: Tokenizer) -> dict[str, Any]:
    """For transformers' apply_chat_template."""
    template = tokenizer.chat_template(bool(chat.tools))
    if reserved := tokenizer.reserved_arguments & chat.template_kwargs.keys():
        raise InvalidRequestError(
            f"chat_template_kwargs may not set {min(reserved)}. Leave it out.",
            "chat_template_kwargs",
        )
    if chat.documents and not template.reads("documents"):
        raise InvalidRequestError(
            "The model's chat template takes no documents. Put them in a message.", "documents"
        )
    return {
        **_effort_arguments(chat, tokenizer),
        **chat.template_kwargs,
        "tools": list(chat.tools) or None,
        "documents": list(chat.documents) or None,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message,
    }


def _effort_arguments(chat: Chat, tokenizer: Tokenizer) -> dict[str, Any]:
    effort, template = chat.reasoning_effort, tokenizer.chat_template(bool(chat.tools))
    if chat.thinking is not None and template.reads("enable_thinking"):
        return {"enable_thinking": chat.thinking}
    if effort is None:
        return {}
    if template.reads("reasoning_effort"):
        return {"reasoning_effort": effort}
    return {"enable_thinking": effort != "none"}


def reply_markup(chat: Chat, tokenizer: Tokenizer, prompt: str) -> Markup:
    template = tokenizer.chat_template(bool(chat.tools))
    thinking, starts_thinking = find_thinking(chat.reasoning_parser, template.text), False
    if thinking and chat.continue_final_message:
        begun = str(chat.messages[-1].get("content"))
        starts_thinking = begun.rfind(thinking.opening) > begun.rfind(thinking.closing)
        thinking = thinking if starts_thinking else None
    elif thinking:
        starts_thinking = prompt.rstrip().endswith(thinking.opening)
        thinking = None if prompt.rstrip().endswith(thinking.closing) else thinking

    calls = None
    if chat.callable_tools:
        calls = find_call_format(chat.tool_call_parser, template.text)
        if not (chat.must_call or template.reads("tools")):
            raise InvalidRequestError(
                "The model's chat template does not show it any tools. Set tool_choice to "
                '"required" or to one function, or serve it with a --chat-template that does.',
                "tools",
            )
        if not (chat.must_call or calls):
            raise InvalidRequestError(
                "The format in which this model calls tools is not known. Set tool_choice to "
                '"required" or to one function, or serve it with --tool-call-parser.',
                "tools",
            )
        calls = calls or PLAIN
    names = frozenset(chat.callable_tools)
    return Markup(thinking=thinking, starts_thinking=starts_thinking, calls=calls, tool_names=names)


def reply_rules(chat: Chat, answer: Shape | None) -> Rules:
    functions = {
        index: tool["function"]
        for index, tool in enumerate(chat.tools)
        if tool["function"]["name"] in chat.callable_tools
    }
    is_limited = answer or chat.must_call or chat.one_call or len(functions) < len(chat.tools)
    if not (is_limited or any(function.get("strict") for function in functions.values())):
        return Rules()
    calls = {}
    for index, function in functions.items():
        schema = _ANY_OBJECT
        if chat.must_call or function.get("strict"):
            schema = {**_ANY_OBJECT, **(function.get("parameters") or _NO_ARGUMENTS)}
        if schema["type"] != "object":
            raise cannot_enforce(f"tools[{index}]", 'its parameters are not of the type "object"')
        calls[function["name"]] = json_shape(schema, f"tools[{index}]")
    return Rules(answer=answer, calls=calls, must_call=chat.must_call, one_call=chat.one_call)
