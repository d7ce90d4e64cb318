"""The ways in which models write thoughts and calls, as data.

The command line imports this file for its help, so it must import nothing slow.
"""

import re
import secrets
import string
from dataclasses import astuple, dataclass, replace

# What is often a token of its own, such as <|call|>, </think> or [ARGS].
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Its markers, words and single other characters."""
    return _ATOM.findall(text)


def words(text: str) -> list[str]:
    """Its atoms but the blank ones, since models are free with blank space."""
    return [atom for atom in atoms(text) if not atom.isspace()]


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    headers: tuple[str, ...] = ()  # one of these may come before the answer
    footer: str = ""  # and this after it
    always_has_header: bool = False  # even where there is no thought
    next_message: str = ""  # comes after a closing or a footer, if a reply is several messages
    cue: str = ""  # what a template for it holds, if the markers do not tell

    @property
    def literals(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.headers, self.footer, self.next_message


@dataclass(frozen=True)
class Tags:
    """Each argument stands between tags. A string is bare text, so only the schema tells types."""

    before_key: str
    after_key: str
    after_value: str


@dataclass(frozen=True)
class Keywords:
    """Arguments as in a programming language: `(city="Oslo", days=2)`."""

    opening: str
    assign: str
    separator: str
    closing: str
    quote: str = ""  # a marker around strings, which then have no escapes


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written `opening before CALL between CALL after closing`.

    Each CALL is `before_name NAME after_name ARGUMENTS after_arguments`.
    """

    opening: str
    before: str = ""
    before_name: str = ""
    after_name: str = ""
    arguments: Tags | Keywords | None = None  # None is a JSON object
    after_arguments: str = ""
    between: str | None = None  # None if a reply has only one call
    after: str = ""
    closing: str = ""
    end: str = ""  # the token with which the model then waits for results
    may_be_bare: bool = False  # a reply may start with its calls, with no opening
    variants: tuple["CallFormat", ...] = ()  # what the same models also write
    cue: str = ""  # what a template for it holds, if it never writes the opening
    has_short_ids: bool = False

    @property
    def spellings(self) -> tuple["CallFormat", ...]:
        return self, *self.variants

    @property
    def literals(self) -> tuple[str, ...]:
        own = self.opening, self.before, self.before_name, self.after_name, self.after_arguments
        ending = self.between or "", self.after, self.closing, self.end
        return *own, *ending, *(astuple(self.arguments) if self.arguments else ())

    def new_id(self) -> str:
        prefix, length = ("", SHORT_ID) if self.has_short_ids else ("call_", 24)
        alphabet = string.ascii_letters + string.digits
        return prefix + "".join(secrets.choice(alphabet) for _ in range(length))


SHORT_ID = 9  # Mistral's templates refuse any id but nine letters and digits

THINK = Thinking("<think>", "</think>")
_MISTRAL_THINK = Thinking("[THINK]", "[/THINK]")
_GEMMA_THINK = Thinking("<|channel>thought\n", "<channel|>")
_GRANITE_THINK = Thinking(
    "<think>", "</think>", ("<response>",), "</response>", cue="<response></response>"
)
_HARMONY_THINK = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    headers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    footer="<|end|>",
    always_has_header=True,
    next_message="<|start|>assistant",
    cue="<|channel|>analysis",
)
THINKING_FORMATS = (
    *(_HARMONY_THINK, _GRANITE_THINK, THINK, _MISTRAL_THINK, _GEMMA_THINK),
    Thinking("Here is my thought process:", "Here is my response:"),
    Thinking(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", footer="[END FINAL RESPONSE]"
    ),
    Thinking("◁think▷", "◁/think▷"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ("<|START_RESPONSE|>",),
        "<|END_RESPONSE|>",
        always_has_header=True,
    ),
)

_OBJECT = CallFormat(
    opening="", before_name='{"name": "', after_name='", "arguments": ', after_arguments="}"
)
_LIST = replace(_OBJECT, before="[", between=", ", after="]")
HERMES = replace(
    _OBJECT,
    opening="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n",
    closing="</tool_call>",
)
LLAMA = replace(
    _OBJECT,
    opening="<|python_tag|>",
    after_name='", "parameters": ',
    between="; ",
    end="<|eom_id|>",
    may_be_bare=True,
)
MISTRAL_NAMED = CallFormat(
    opening="[TOOL_CALLS]", after_name="[ARGS]", between="[TOOL_CALLS]", has_short_ids=True
)
MISTRAL = replace(_LIST, opening="[TOOL_CALLS]", variants=(MISTRAL_NAMED,), has_short_ids=True)
# For a model whose template knows no tools. Small models that can call were often trained on this.
BUILT_IN = replace(_LIST, opening="<tool_call>", closing="</tool_call>")
GRANITE = replace(_LIST, opening="<|tool_call|>", variants=(BUILT_IN,))
# For a call that is forced while formats are switched off.
PLAIN = replace(_OBJECT, between="; ", may_be_bare=True)

_XML = replace(
    HERMES,
    before_name="<function=",
    after_name=">\n",
    arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    after_arguments="</function>",
)
QWEN_XML = replace(
    _XML, variants=(replace(_XML, opening="<function=", before="", before_name="", between=None),)
)
GLM = CallFormat(
    opening="<tool_call>",
    arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    between="</tool_call><tool_call>",
    closing="</tool_call>",
    end="<|observation|>",
)
GEMMA = CallFormat(
    opening="<|tool_call>",
    before_name="call:",
    arguments=Keywords("{", ":", ",", "}", quote='<|"|>'),
    between="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    end="<|tool_response>",
)
PYTHON_ARGUMENTS = Keywords("(", "=", ", ", ")")
PYTHON = CallFormat(
    opening="<|tool_call_start|>",
    before="[",
    arguments=PYTHON_ARGUMENTS,
    between=", ",
    after="]",
    closing="<|tool_call_end|>",
    may_be_bare=True,
    cue="List of tools: ",
)
_ADDRESSED = CallFormat(
    opening="<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    end="<|call|>",
)
HARMONY = replace(
    _ADDRESSED,
    variants=(
        replace(
            _ADDRESSED, opening=" to=functions.", after_name="<|channel|>commentary json<|message|>"
        ),
        replace(_ADDRESSED, opening="<|channel|>analysis to=functions."),
    ),
)
CALL_FORMATS = (
    HERMES,
    QWEN_XML,
    GLM,
    LLAMA,
    MISTRAL,
    MISTRAL_NAMED,
    GRANITE,
    GEMMA,
    PYTHON,
    HARMONY,
)

# What --tool-call-parser and --reasoning-parser take, under vLLM's names.
NAMED_CALLS = {
    "hermes": (HERMES,),
    "llama3_json": (LLAMA,),
    "mistral": (MISTRAL, MISTRAL_NAMED),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "glm45": (GLM,),
    "glm47": (GLM,),
    "gemma4": (GEMMA,),
    "openai": (HARMONY,),
    "pythonic": (PYTHON,),
    "granite": (GRANITE,),
}
NAMED_THINKING = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "glm45": THINK,
    "mistral": _MISTRAL_THINK,
    "gemma4": _GEMMA_THINK,
    "openai_gptoss": _HARMONY_THINK,
}
TOOL_CALL_PARSERS = ("auto", "none", *NAMED_CALLS)
REASONING_PARSERS = ("auto", "none", *NAMED_THINKING)
