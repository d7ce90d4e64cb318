"""From a conversation to its prompt, and to what its reply may hold."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.errors import InvalidRequestError
from treadle.sampling_params import SamplingParams
from treadle.text.markup.formats import (
    BUILT_IN,
    NAMED_CALLS,
    NAMED_THINKING,
    PLAIN,
    CallFormat,
    Thinking,
)
from treadle.text.markup.parser import Markup
from treadle.text.markup.writer import write_calls
from treadle.text.structured.checking import GrammarChecker, cannot_enforce
from treadle.text.structured.grammar import Rules
from treadle.text.structured.shapes import Shape, answer_shape, json_shape
from treadle.text.template.history import Abilities, Message, fit, kept_whole, names_a_marker
from treadle.text.template.probe import EFFORTS, Profile, probe
from treadle.text.template.tools import (
    Tool,
    as_function,
    built_in_prompt,
    grammar_of,
    plainer_forms,
)
from treadle.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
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
    tools: Sequence[Tool] = ()  # in the form of OpenAI's chat completions
    callable_tools: Collection[str] = ()  # those that tool_choice leaves
    must_call: bool = False
    one_call: bool = False
    tool_call_parser: str = "auto"

    @property
    def functions(self) -> dict[int, Mapping[str, Any]]:
        """Those that may be called, by their place in `tools`."""
        functions = enumerate(as_function(tool)["function"] for tool in self.tools)
        return {index: each for index, each in functions if each["name"] in self.callable_tools}


@dataclass(frozen=True)
class Prompt:
    """A chat's text, and what was given to the template for it."""

    text: str
    messages: list[Message]
    arguments: dict[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        """`variables` are the defaults of chat_template_kwargs."""
        self._tokenizer = tokenizer
        self._variables = variables
        self._check_variables(variables, "--default-chat-template-kwargs")
        # A model may have a template of its own for tools.
        self._plain = probe(tokenizer, variables, with_tools=False)
        self._with_tools = probe(tokenizer, variables, with_tools=True)
        self.thinking = self._plain.thinking
        example = write_calls([("name", {"key": "value"})], self._with_tools.calls or BUILT_IN)
        _log.debug(
            "Tools are shown by %s, and a call is read as %r.",
            "the chat template" if self._shows_tools("auto") else "the built-in prompt",
            example,
        )

    def prompt(self, chat: Chat) -> Prompt:
        """If the template refuses the chat, it is offered plainer forms of it."""
        first_refusal = None
        for messages, arguments in self._forms(chat):
            try:
                text = self._tokenizer.render_chat(messages, **arguments)
            except InvalidRequestError as refusal:
                first_refusal = first_refusal or refusal
            else:
                self._warn_of_cuts(messages, text)
                return Prompt(text, messages, arguments)
        assert first_refusal
        raise first_refusal

    def markup(self, chat: Chat, prompt: str, has_answer_shape: bool) -> Markup:
        thinking, starts_thinking = self._thinking_after(prompt, chat)
        if not chat.callable_tools:
            return Markup(thinking=thinking, starts_thinking=starts_thinking)
        if not (calls := self._call_format(chat.tool_call_parser)) and not chat.must_call:
            raise InvalidRequestError(
                "This server is set to read no tool calls. Set tool_choice to "
                '"required" or to one function, or serve the model with --tool-call-parser auto.',
                "tools",
            )
        functions = chat.functions
        # No grammar holds a call without its markers, and an answer in JSON may look like one.
        free = (f for i, f in functions.items() if not _is_strict(chat.tools[i], f))
        return Markup(
            thinking=thinking,
            starts_thinking=starts_thinking,
            calls=calls or PLAIN,
            tools={each["name"]: each.get("parameters") or {} for each in functions.values()},
            custom_tools={
                each["name"] for i, each in functions.items() if "custom" in chat.tools[i]
            },
            lone_tools=() if has_answer_shape else {each["name"] for each in free},
            must_call=chat.must_call,
            one_call=chat.one_call,
        )

    def _warn_of_cuts(self, messages: Sequence[Message], prompt: str) -> None:
        """Some templates take a thought's markers for a thought wherever they stand."""
        if not (thinking := self.thinking):
            return
        for message in messages:
            if names_a_marker(message, thinking) and message["content"].strip() not in prompt:
                _log.warning(
                    "The chat template leaves out part of an earlier answer, because it holds %r. "
                    "Reword that answer, or use another --chat-template.",
                    thinking.closing,
                )
                return

    def _forms(self, chat: Chat) -> Iterator[tuple[list[Message], dict[str, Any]]]:
        tools, format = list(map(as_function, chat.tools)), self._call_format(chat.tool_call_parser)
        instructions = ""
        if not self._shows_tools(chat.tool_call_parser):
            if format and chat.callable_tools:
                instructions = built_in_prompt(tools, format)
            tools = []
        profile = self._with_tools if tools else self._plain
        can = profile.can
        if instructions and not self._with_tools.calls:  # or the model would see two formats
            can = replace(can, calls=False, lone_results=False)
        arguments = self._arguments(chat, profile, bool(tools))
        only_system = Abilities(system=can.system, system_after_any_role=can.system_after_any_role)
        for abilities in dict.fromkeys((can, only_system, Abilities())):
            messages = fit(chat.messages, abilities, format or BUILT_IN, instructions)
            if self.thinking and chat.reasoning_parser != "none":
                messages = [kept_whole(message, self.thinking) for message in messages]
            for shown in plainer_forms(tools, profile.shows_keywords, profile.shows_references):
                yield (
                    messages,
                    {**arguments, "tools": shown or ([] if profile.needs_tools else None)},
                )

    def _shows_tools(self, parser: str) -> bool:
        """A template's list of tools is no use if the calls that it asks for cannot be read."""
        profile = self._with_tools
        return profile.shows_tools and (profile.calls is not None or parser != "auto")

    def _call_format(self, parser: str) -> CallFormat | None:
        found = self._with_tools.calls
        if parser in NAMED_CALLS:
            return found if found in NAMED_CALLS[parser] else NAMED_CALLS[parser][0]
        return None if parser == "none" else found or BUILT_IN

    def _arguments(self, chat: Chat, profile: Profile, with_tools: bool) -> dict[str, Any]:
        """For transformers' apply_chat_template."""
        self._check_variables(chat.template_kwargs, "chat_template_kwargs")
        if chat.documents and not self._tokenizer.chat_template(with_tools).reads("documents"):
            raise InvalidRequestError(
                "The model's chat template takes no documents. Put them in a message.", "documents"
            )
        return {
            **self._variables,
            **_effort_variables(chat, profile),
            **chat.template_kwargs,
            "documents": list(chat.documents) or None,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }

    def _check_variables(self, variables: Mapping[str, Any], field: str) -> None:
        if reserved := self._tokenizer.reserved_arguments & variables.keys():
            raise InvalidRequestError(f"{field} may not set {min(reserved)}. Leave it out.", field)

    def _thinking_after(self, prompt: str, chat: Chat) -> tuple[Thinking | None, bool]:
        """The markers of a thought, if one may come, and whether the prompt has opened it."""
        thinking = NAMED_THINKING.get(chat.reasoning_parser)
        if chat.reasoning_parser == "auto":
            thinking = (self._with_tools if chat.tools else self._plain).thinking or self.thinking
        if thinking is None:
            return None, False
        opening, closing = thinking.opening.strip(), thinking.closing
        if chat.continue_final_message:
            begun = str(chat.messages[-1].get("content"))
            is_open = begun.rfind(opening) > begun.rfind(closing)
            return thinking if is_open else None, is_open
        is_over = prompt.rstrip().endswith(closing) and not thinking.headers
        return None if is_over else thinking, prompt.rstrip().endswith(opening)


def _effort_variables(chat: Chat, profile: Profile) -> dict[str, Any]:
    """The nearest that the template takes."""
    effort, is_on = chat.reasoning_effort, chat.thinking
    if is_on is False:
        effort = "none"
    elif effort is not None:
        is_on = is_on or effort != "none"
    variables: dict[str, Any] = {} if is_on is None else dict.fromkeys(profile.switches, is_on)
    if effort in EFFORTS and profile.efforts and not (is_on and effort == "none"):
        wanted = EFFORTS.index(effort)
        levels = [level for level in profile.efforts if level != "none" or not is_on] or ["none"]
        variables["reasoning_effort"] = min(levels, key=lambda e: abs(EFFORTS.index(e) - wanted))
    return variables


def reply_rules(chat: Chat, answer: Shape | None, lenient: GrammarChecker | None) -> Rules:
    """With `lenient`, the schema of a tool that is not strict is relaxed where it must be."""
    functions = chat.functions
    is_limited = answer or chat.must_call or chat.one_call or len(functions) < len(chat.tools)
    if not (is_limited or any(_is_strict(chat.tools[i], f) for i, f in functions.items())):
        return Rules()
    calls = {
        function["name"]: _call_shape(chat, index, function, lenient)
        for index, function in functions.items()
    }
    return Rules(answer=answer, calls=calls)


def _is_strict(tool: Tool, function: Mapping[str, Any]) -> bool:
    return bool(function.get("strict") or grammar_of(tool))


def _call_shape(
    chat: Chat, index: int, function: Mapping[str, Any], lenient: GrammarChecker | None
) -> Shape:
    field, tool = f"tools[{index}]", chat.tools[index]
    if grammar := grammar_of(tool):
        kind = "regex" if grammar["syntax"] == "regex" else "grammar"
        given: dict[str, Any] = {kind: grammar["definition"]}
        shape = answer_shape(SamplingParams(**given), field)
        assert shape
        return shape
    schema = _ANY_OBJECT
    if chat.must_call or function.get("strict") or "custom" in tool:
        schema = {**_ANY_OBJECT, **(function.get("parameters") or _NO_ARGUMENTS)}
    if schema["type"] != "object":
        raise cannot_enforce(field, 'its parameters are not of the type "object"')
    return json_shape(schema, field, None if function.get("strict") else lenient)
