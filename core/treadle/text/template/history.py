"""Rewrites a conversation so that a template shows all of it.

Only what the template would drop or refuse is changed. Each change depends on the messages up to
it and on none after it, so a conversation's prompt grows at its end and the prefix cache holds.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import InvalidRequestError
from treadle.text.markup.formats import SHORT_ID, CallFormat, Thinking
from treadle.text.markup.writer import write_calls

Message = dict[str, Any]

_SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{SHORT_ID}}}")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
# What is yet to be joined to a turn. Joining one by one would copy a long turn again and again.
_MORE = " more"


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template shows. The defaults need nothing but user and assistant turns."""

    system: bool = False
    system_after_any_role: bool = False  # and not only if the last message is the user's
    later_system: bool = False
    assistant_first: bool = False
    repeated_roles: bool = False
    empty_turns: bool = False
    calls: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False
    user_after_results: bool = False
    lone_results: bool = False  # a result whose call is only text, or is missing
    needs_ids: bool = False  # short ones, and a name on each result
    needs_text_arguments: bool = False


def fit(
    messages: Sequence[Mapping[str, Any]],
    can: Abilities,
    format: CallFormat,
    instructions: str = "",
) -> list[Message]:
    """`instructions` go after the leading system messages. `format` is for calls as plain text."""
    rest = [_tidied(message) for message in messages]
    count = next((i for i, each in enumerate(rest) if each.get("role") != "system"), len(rest))
    leading, rest = rest[:count], rest[count:]
    leading += [{"role": "system", "content": instructions}] if instructions else []
    system = [_joined(leading[0], *(each["content"] for each in leading[1:]))] if leading else []

    turns: list[Message] = []
    for message, results in _exchanges(_with_calls_joined(rest)):
        if message.get("tool_calls"):
            added = _exchange(message, results, can, format)
        elif message.get("role") == "tool" and not can.lone_results:
            added = [_plain_results([message])]
        elif message.get("role") == "system" and not can.later_system:
            added = _later_system(message, turns)
        else:
            added = [message]
        for turn in added:
            _append(turns, turn, can)
    for index, turn in enumerate(turns):
        if more := turn.pop(_MORE, None):
            turns[index] = _joined(turn, *more)

    ends_with_user = bool(turns) and turns[-1].get("role") == "user"
    if system and not (can.system and (can.system_after_any_role or ends_with_user)):
        first = turns.pop(0) if turns and turns[0].get("role") == "user" else {"role": "user"}
        turns.insert(
            0, _joined({**first, "content": system.pop()["content"]}, first.get("content"))
        )
    if turns and turns[0].get("role") == "assistant" and not can.assistant_first:
        turns.insert(0, {"role": "user", "content": ""})
    return system + turns


def names_a_marker(message: Message, thinking: Thinking) -> bool:
    """Whether it is an answer that holds a thought's closing marker, and begins with no thought."""
    text = message["content"]
    if message.get("role") != "assistant" or not isinstance(text, str):
        return False
    return thinking.closing in text and not text.lstrip().startswith(thinking.opening)


def kept_whole(message: Message, thinking: Thinking) -> Message:
    """Unless told the thought, a template may cut an answer where it names the closing marker."""
    return {"reasoning_content": "", **message} if names_a_marker(message, thinking) else message


def _tidied(message: Mapping[str, Any]) -> Message:
    calls = message.get("tool_calls") or () if isinstance(message, Mapping) else [None]
    if not all(isinstance(call, Mapping) for call in calls):
        raise InvalidRequestError(
            'Each of messages must be a dict like {"role": "user", "content": "Hello"}, and each '
            "of its tool_calls a dict too.",
            "messages",
        )
    tidy = {key: value for key, value in message.items() if key != "tool_calls"}
    if tidy.get("role") == "developer":
        tidy["role"] = "system"
    if tidy.get("content") is None:
        tidy["content"] = ""
    if calls:
        tidy["tool_calls"] = [_tidy_call(call) for call in calls]
    # Templates differ in the name that they read.
    if thought := next(filter(None, map(tidy.get, _THOUGHT_FIELDS)), None):
        tidy |= dict.fromkeys(_THOUGHT_FIELDS, thought)
    return tidy


def _tidy_call(call: Mapping[str, Any]) -> Message:
    """A function call whose arguments are an object, which is all that many templates take."""
    if custom := call.get("custom"):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
    else:
        given = call.get("function") or call
        function = {"name": given.get("name"), "arguments": _as_object(given.get("arguments"))}
    others = {key: value for key, value in call.items() if key == "id" and value}
    return {**others, "type": "function", "function": function}


def _as_object(arguments: object) -> Mapping[str, Any]:
    if isinstance(arguments, str):
        try:
            value = json.loads(arguments.strip() or "{}")
            json.dumps(value, ensure_ascii=False).encode()  # a model may escape half a character
        except (ValueError, RecursionError):
            value = None
        return value if isinstance(value, dict) else {"malformed_arguments": arguments}
    if isinstance(arguments, Mapping | None):
        return arguments or {}
    return {"malformed_arguments": arguments}


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """Some clients give each of several calls a message of its own, and the results after all."""
    joined: list[Message] = []
    for message in messages:
        only_calls = "tool_calls" in message and not (message["content"] or message.get("thinking"))
        if only_calls and joined and "tool_calls" in joined[-1]:
            joined[-1]["tool_calls"] += message["tool_calls"]
        else:
            joined.append(message)
    return joined


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    at = 0
    while at < len(messages):
        start, at = at, at + 1
        while messages[start].get("tool_calls") and at < len(messages):
            if messages[at].get("role") != "tool":
                break
            at += 1
        yield messages[start], messages[start + 1 : at]


def _exchange(
    message: Message, results: list[Message], can: Abilities, format: CallFormat
) -> list[Message]:
    calls, text = message["tool_calls"], message["content"]
    shows_text = can.text_with_calls or not _text_of(text).strip()
    if not can.calls or (not shows_text and can.lone_results):
        functions = [call["function"] for call in calls]
        written = write_calls([(each["name"], each["arguments"]) for each in functions], format)
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        results = [result for each in _matched(calls, results) for result in each]
        if results and not can.lone_results:
            results = [_plain_results(results)]
        return [
            _joined(plain, written, between="" if _text_of(text)[-1:].isspace() else "\n"),
            *results,
        ]

    before = []
    if not can.text_with_calls:  # even a blank one, which gpt-oss refuses beside a thought
        message = {**message, "content": ""}
    if not shows_text:
        if results:
            note = f"(Before this call, the assistant wrote: {_text_of(text).strip()})"
            results = [_joined(results[0], note), *results[1:]]
        else:
            before = [{"role": "assistant", "content": text}]
    answers = _matched(calls, results)
    # Gemma's template finds a result's tool by the id, even where there is none.
    ids = {call.get("id") for call in calls}
    are_distinct = len(ids) == len(calls)
    if can.needs_ids or not are_distinct or (any(ids) and not all(map(_id_of, results))):
        calls = [{**call, "id": _short_id(call, i, are_distinct)} for i, call in enumerate(calls)]
        answers = [
            [{"name": call["function"]["name"], **one, "tool_call_id": call["id"]} for one in each]
            for call, each in zip(calls, answers, strict=True)
        ]
    if can.needs_text_arguments:
        calls = list(map(with_text_arguments, calls))
    if can.parallel_calls:
        in_order = [one for each in answers for one in each]
        return [*before, {**message, "tool_calls": calls}, *in_order]
    for call, each in zip(calls, answers, strict=True):
        before += [{**message, "tool_calls": [call]}, *each]
        message = {"role": "assistant", "content": ""}
    return before


def with_text_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _matched(calls: list[Message], results: list[Message]) -> list[list[Message]]:
    """Each call's results. Few templates show ids, so only the order can tell the model."""
    places = {call["id"]: index for index, call in enumerate(calls) if "id" in call}
    are_distinct = len(places) == len(calls)
    by_name: dict[object, deque[int]] = {}  # Ollama's results have a name and no id
    for index, call in enumerate(calls):
        by_name.setdefault(call["function"]["name"], deque()).append(index)
    matched: list[list[Message]] = [[] for _ in calls]
    for index, result in enumerate(results):
        named = by_name.get(result.get("name"))
        in_turn = named.popleft() if named else min(index, len(calls) - 1)
        place = places.get(_id_of(result), in_turn) if are_distinct else in_turn
        matched[place].append(result)
    return matched


def _id_of(result: Message) -> object:
    return result.get("tool_call_id")


def _short_id(call: Message, index: int, is_distinct: bool) -> str:
    given = str((is_distinct and call.get("id")) or (index, call["function"]))
    if _SHORT_ID.fullmatch(given):
        return given
    return hashlib.blake2b(given.encode(errors="replace")).hexdigest()[:SHORT_ID]


def _plain_results(results: list[Message]) -> Message:
    texts = (f"<tool_response>\n{_text_of(each['content'])}\n</tool_response>" for each in results)
    return {"role": "user", "content": "\n".join(texts)}


def _later_system(message: Message, turns: list[Message]) -> list[Message]:
    """It joins the message before, since a new user turn makes templates drop earlier thoughts."""
    text = f"<system>\n{_text_of(message['content'])}\n</system>"
    if turns and turns[-1].get("role") in ("user", "tool"):
        turns[-1].setdefault(_MORE, []).append(text)
        return []
    return [{"role": "user", "content": text}]


def _append(turns: list[Message], turn: Message, can: Abilities) -> None:
    last, role = turns[-1] if turns else {}, turn.get("role")
    if role == "assistant" and not (can.empty_turns or turn["content"] or "tool_calls" in turn):
        turn = {**turn, "content": " "}
    if role == "user" and last.get("role") == "tool" and not can.user_after_results:
        turns.append({"role": "assistant", "content": "OK."})
    is_repeat = role == last.get("role") and role in ("user", "assistant")
    if is_repeat and not (can.repeated_roles or "tool_calls" in last or "tool_calls" in turn):
        last.setdefault(_MORE, []).append(turn["content"])
    else:
        turns.append(turn)


def _joined(message: Message, *more: Any, between: str = "\n\n") -> Message:
    """Content is text, or a list of parts."""
    if not more:
        return message
    contents = [content for content in (message.get("content"), *more) if content]
    if all(isinstance(content, str) for content in contents):
        return {**message, "content": between.join(contents)}
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
    return {**message, "content": [part for parts in lists for part in parts]}


def _text_of(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
