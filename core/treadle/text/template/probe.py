"""Renders small conversations at start-up, to see what a template shows and how it writes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from treadle.errors import InvalidRequestError
from treadle.text.markup.formats import MARKER, CallFormat, Thinking, words
from treadle.text.markup.writer import Call
from treadle.text.template import learning
from treadle.text.template.history import Abilities, Message, with_text_arguments
from treadle.text.template.learning import CALL_IDS, NAMES, common_end, common_start
from treadle.text.template.tools import KEYWORDS, Tool
from treadle.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_SWITCHES = ("enable_thinking", "thinking")
_LONG_IDS = ("call_probe_0123456789_a", "call_probe_0123456789_b")
_MARK = re.compile(r"mark\d+x")
_ANSWER, _THOUGHT = "mark90x", "mark91x"


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What the probe found, for requests with tools or for those without."""

    can: Abilities
    shows_tools: bool
    shows_keywords: bool  # parameters that are named like a schema's keywords
    shows_references: bool  # what a parameter's $ref or anyOf stands for
    needs_tools: bool  # it refuses None in their place
    calls: CallFormat | None
    thinking: Thinking | None
    switches: tuple[str, ...]  # the variables that turn thinking on and off
    efforts: tuple[str, ...]  # the values of reasoning_effort that it takes


def probe(tokenizer: Tokenizer, variables: Mapping[str, Any], with_tools: bool) -> Profile:
    return _Probe(tokenizer, variables, with_tools).profile()


def _tool(name: str, parameters: Mapping[str, Any] = learning.PARAMETERS) -> Tool:
    function = {"name": name, "description": "A probe.", "parameters": parameters}
    return {"type": "function", "function": function}


class _Probe:
    def __init__(
        self, tokenizer: Tokenizer, variables: Mapping[str, Any], with_tools: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.chat_template(with_tools)
        self._variables = {**variables, "tools": list(map(_tool, NAMES)) if with_tools else None}
        self._can = Abilities()  # how calls must be given, while that is being found out

    def profile(self) -> Profile:
        refuses_none = not (self._variables["tools"] or self._shows("u"))
        needs_tools = refuses_none and self._shows("u", tools=[])
        if needs_tools:
            self._variables["tools"] = []
        prompt = self._render(self._messages("u"))
        shows_tools = NAMES[0] in prompt
        can = self._abilities(shows_tools)
        calls = learning.learn_calls(self._written, 1 + can.parallel_calls) if can.calls else None
        if shows_tools and not can.calls:
            calls = learning.hinted_calls(prompt, self._is_telling_token)
        return Profile(
            can=can,
            shows_tools=shows_tools,
            shows_keywords=not shows_tools or self._shows_keywords(),
            shows_references=not shows_tools or self._shows_references(),
            needs_tools=needs_tools,
            calls=calls,
            thinking=self._thinking(),
            switches=tuple(filter(self._is_switch, _SWITCHES)),
            efforts=self._efforts(),
        )

    def _shows_keywords(self) -> bool:
        properties = {KEYWORDS[0]: {"type": "string", "description": _ANSWER}}
        tool = _tool(NAMES[0], {**learning.PARAMETERS, "properties": properties})
        return _ANSWER in self._render(self._messages("u"), tools=[tool])

    def _shows_references(self) -> bool:
        """A template that refuses them drops nothing, and is offered a plainer form then."""
        properties = {"alpha": {"anyOf": [{"$ref": "#/$defs/A"}], "description": "A value."}}
        more = {"properties": properties, "$defs": {"A": {"type": "string", "enum": [_ANSWER]}}}
        tool = _tool(NAMES[0], {**learning.PARAMETERS, **more})
        return _ANSWER in (self._render(self._messages("u"), tools=[tool]) or _ANSWER)

    def _abilities(self, shows_tools: bool) -> Abilities:
        if not self._shows("uau"):  # it picks among the messages on purpose, so leave them alone
            shown = [each.name for each in fields(Abilities) if not each.name.startswith("needs")]
            return Abilities(**dict.fromkeys(shown, True))
        calls = self._find_how_to_give_calls()
        knows_results = calls or shows_tools
        ends_otherwise = self._shows("sucr" if calls else "sua")
        system = self._shows("su") and self._shows("suau")
        return replace(
            self._can,
            # With tools, a prompt must not change its start when a result comes.
            system=system and (ends_otherwise or not shows_tools),
            system_after_any_role=ends_otherwise,
            later_system=self._shows("suasu") and self._shows("usu"),
            assistant_first=self._shows("au") and (not calls or self._shows("crau")),
            repeated_roles=self._shows("uuaau"),
            empty_turns=self._shows("ueu"),
            calls=calls,
            parallel_calls=calls and self._shows("uprrau"),
            text_with_calls=calls and self._shows("utrau"),
            user_after_results=not knows_results or self._shows("ucru" if calls else "uaru"),
            lone_results=knows_results and self._shows("uarau"),
        )

    def _find_how_to_give_calls(self) -> bool:
        for needs_text_arguments in (False, True):
            for needs_ids in (False, True):
                self._can = Abilities(
                    needs_ids=needs_ids, needs_text_arguments=needs_text_arguments
                )
                if self._shows("ucr") and self._shows("ucrcrau"):
                    return True
        self._can = Abilities()
        return False

    def _messages(self, script: str) -> list[Message]:
        """A message for each letter, each with a numbered mark in it.

        The letters are system, user, assistant, an empty turn, a call, a call with text,
        parallel calls, and a result.
        """
        marks = (f"mark{number}x" for number in range(2 * len(script)))
        messages: list[Message] = []
        waiting: list[Message] = []
        for letter in script:
            role = {"s": "system", "u": "user", "r": "tool"}.get(letter, "assistant")
            message: Message = {"role": role, "content": "" if letter in "ecp" else next(marks)}
            if letter in "ctp":
                names = NAMES if letter == "p" else NAMES[:1]
                message["tool_calls"] = self._calls([(n, {"alpha": next(marks)}) for n in names])
                waiting = list(message["tool_calls"])
            if letter == "r":
                call = waiting.pop(0) if waiting else self._calls([(NAMES[0], {})])[0]
                message["tool_call_id"] = call["id"]
                message |= {"name": call["function"]["name"]} if self._can.needs_ids else {}
            messages.append(message)
        return messages

    def _calls(self, calls: Sequence[Call], ids: Sequence[str] = ()) -> list[Message]:
        ids = ids or (CALL_IDS if self._can.needs_ids else _LONG_IDS)
        written: list[Message] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, (name, arguments) in zip(ids, calls, strict=False)
        ]
        if self._can.needs_text_arguments:
            return list(map(with_text_arguments, written))
        return written

    def _render(self, messages: list[Message], **changes: Any) -> str:
        """Nothing, if the template refuses."""
        try:
            return self._tokenizer.render_chat(messages, **{**self._variables, **changes})
        except InvalidRequestError:
            return ""

    def _shows(self, script: str, **changes: Any) -> bool:
        """Whether every mark of the script's messages reaches the prompt, in order."""
        messages = self._messages(script)
        wanted = _MARK.findall(str(messages))
        shown = list(dict.fromkeys(_MARK.findall(self._render(messages, **changes))))
        if script.startswith("s"):  # a template may put the first system message where it likes
            shown.sort(key=lambda mark: mark != wanted[0])
        return shown == wanted

    def _turn(self, **fields: Any) -> str:
        """A conversation that ends with this reply."""
        messages = [*self._messages("u"), {"role": "assistant", "content": "", **fields}]
        return self._render(messages, add_generation_prompt=False)

    def _written(self, calls: Sequence[Call]) -> tuple[str, str]:
        whole = self._turn(tool_calls=self._calls(calls, CALL_IDS))
        before, _, after = self._turn(content=_ANSWER).partition(_ANSWER)
        if not whole.startswith(before := before.rstrip()):
            before = common_start(whole, self._render(self._messages("u")))
        text, ending = whole.removeprefix(before), common_end(whole, after)
        text = text.removesuffix(ending).rstrip()
        # If the turn does not end as an answer does, its last marker ends it.
        end = "".join(words(text)[-1:])
        if words(after) and not words(ending) and MARKER.fullmatch(end):
            return text.removesuffix(end), end
        return text, ""

    def _is_telling_token(self, name: str) -> bool:
        """The vocabulary tells nothing if the template writes calls in some way of its own."""
        return bool(self._tokenizer.marker_ids([name])) and not self._template.reads("tool_calls")

    def _thinking(self) -> Thinking | None:
        if known := learning.known_thinking(self._template.text):
            return known
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        before, found, after = self._turn(content=_ANSWER, **thought).partition(_THOUGHT)
        plain = self._turn(content=_ANSWER).partition(_ANSWER)[0]
        learned = found and learning.learn_thinking(before, after.partition(_ANSWER)[0], plain)
        return learned or learning.mentioned_thinking(self._template.text)

    def _is_switch(self, name: str) -> bool:
        if not self._template.reads(name):
            return False
        off, on = (self._render(self._messages("u"), **{name: value}) for value in (False, True))
        return bool(off and on) and off != on

    def _efforts(self) -> tuple[str, ...]:
        """A template that prints any value still means only the usual ones, and those it names."""
        if not self._template.reads("reasoning_effort"):
            return ()
        named = (e for e in EFFORTS if re.search(f"[\"']{e}[\"']", self._template.text))
        likely = {*_USUAL_EFFORTS, *named}
        return tuple(e for e in EFFORTS if e in likely and self._shows("u", reasoning_effort=e))
