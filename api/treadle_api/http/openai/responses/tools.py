"""The tools of a response, as the flat list that a chat has."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, Tag

from treadle import InvalidRequestError
from treadle_api.http.conversation import MAX_TOOLS, Function, Mode, ToolName, tool_arguments
from treadle_api.http.fields import Items, Json, Object, SwitchedOff, Unused, by_type
from treadle_api.http.openai.bodies.messages import Grammar, TextFormat

# These bring the client's own data or machines, and an answer without them would mislead.
_NEEDED_TYPES = ("file_search", "mcp", "code_interpreter", "computer", "computer_use_preview")
_DEFAULT_NAMESPACE = "functions"


class _Callable(Object):
    switched_off: ClassVar[SwitchedOff] = {"allowed_callers": (["direct"],)}
    hints: ClassVar[SwitchedOff] = {"async": (False,), "defer_loading": (False,)}


class _Function(_Callable, Function):
    type: Literal["function"] = "function"


class _GrammarFormat(Grammar):
    type: Literal["grammar"]


class _Custom(_Callable):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: TextFormat | _GrammarFormat | None = None


_Member = Annotated[
    Annotated[_Function, Tag("<function>")] | Annotated[_Custom, Tag("<custom>")],
    by_type("function", "custom", default="function"),
]


class _Namespace(Object):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[Items[_Member], Field(max_length=MAX_TOOLS)]


def _check_dispensable(kind: str) -> str:
    if kind in _NEEDED_TYPES:
        raise ValueError(f"This server cannot run a {kind} tool. Offer a function in its place")
    return kind


class _BuiltIn(Unused):
    type: Annotated[str, AfterValidator(_check_dispensable)]


Tool = Annotated[
    Annotated[_Function, Tag("<function>")]
    | Annotated[_Custom, Tag("<custom>")]
    | Annotated[_Namespace, Tag("<namespace>")]
    | Annotated[_BuiltIn, Tag("<other>")],
    by_type("function", "custom", "namespace", default="function", others=True),
]
Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


class _NamedChoice(Object):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


class _AllowedChoice(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_NamedChoice]


ToolChoice = Mode | _NamedChoice | _AllowedChoice


def flat_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


class Toolbox:
    def __init__(self, lists: Iterable[Iterable[Tool]]) -> None:
        """A tool in a later list replaces an earlier one of its name."""
        self._tools: dict[str, Json] = {}
        self._calls: dict[str, Json] = {}
        for tools in lists:
            names = [self._add(*each) for each in _flattened(tools)]
            if len(set(names)) < len(names):
                raise InvalidRequestError("Two tools have the same name. Rename one.", "tools")
        if len(self._tools) > MAX_TOOLS:
            message = f"There are over {MAX_TOOLS} tools in all. Send fewer."
            raise InvalidRequestError(message, "tools")

    def _add(self, tool: _Function | _Custom, namespace: str | None, preface: str) -> str:
        name = flat_name(namespace, tool.name)
        shown = tool.model_dump(exclude={"type"}, exclude_none=True) | {"name": name}
        if preface:
            shown["description"] = f"{preface}\n\n{tool.description or ''}".rstrip()
        if isinstance(tool, _Custom) and isinstance(tool.format, _GrammarFormat):
            grammar = tool.format.model_dump(exclude={"type"})
            shown["format"] = {"type": "grammar", "grammar": grammar}
        self._tools[name] = {"type": tool.type, tool.type: shown}
        kind = "custom_tool_call" if isinstance(tool, _Custom) else "function_call"
        self._calls[name] = {"type": kind, "name": tool.name}
        self._calls[name] |= {"namespace": namespace} if namespace else {}
        return name

    def chat_arguments(self, choice: ToolChoice, parallel: bool) -> Json:
        tools = list(self._tools.values())
        if isinstance(choice, str):
            return tool_arguments(tools, choice, None, parallel)
        if isinstance(choice, _NamedChoice):
            name = flat_name(choice.namespace, choice.name)
            return tool_arguments(tools, "required", [name], parallel=False)
        names = [flat_name(tool.namespace, tool.name) for tool in choice.tools]
        return tool_arguments(tools, choice.mode, names, parallel)

    def call_of(self, name: str) -> Json:
        """The type, name and namespace of the item for the model's call."""
        return self._calls.get(name, {"type": "function_call", "name": name})


def _flattened(tools: Iterable[Tool]) -> Iterator[tuple[_Function | _Custom, str | None, str]]:
    """Each tool and its namespace, whose description goes before that of its first tool."""
    for tool in tools:
        if isinstance(tool, _Namespace):
            for index, member in enumerate(tool.tools):
                yield member, tool.name, "" if index else tool.description
        elif not isinstance(tool, _BuiltIn):
            yield tool, None, ""
