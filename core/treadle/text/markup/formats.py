"""The formats, and which of them a chat template teaches its model."""

import re
import secrets
import string
from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Each call is `{"name": ..., arguments_key: {...}}`, unless `name_first` says otherwise."""

    opening: str
    closing: str = ""
    arguments_key: str = "arguments"
    is_list: bool = False  # one opening, then the calls in a JSON array
    name_first: str | None = None  # the opening, the name, this, and then the arguments
    may_be_bare: bool = False  # a reply may start with its calls, with no opening
    id_prefix: str = "call_"
    id_length: int = 24

    def new_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return self.id_prefix + "".join(secrets.choice(alphabet) for _ in range(self.id_length))


CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
_THINK, _MISTRAL_THINK = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")
HERMES = CallFormat(opening="<tool_call>", closing="</tool_call>")
LLAMA = CallFormat(opening="<|python_tag|>", arguments_key="parameters", may_be_bare=True)
# Mistral's templates refuse any id but nine letters and digits.
MISTRAL = CallFormat(opening="[TOOL_CALLS]", is_list=True, id_prefix="", id_length=9)
MISTRAL_NAMED = CallFormat(opening="[TOOL_CALLS]", name_first=ARGS, id_prefix="", id_length=9)
# For a call that is forced on a model which has no format of its own.
PLAIN = CallFormat(opening="", may_be_bare=True)


def find_thinking(name: str, template: str) -> Thinking | None:
    if name == "auto":
        return next((t for t in (_THINK, _MISTRAL_THINK) if t.closing in template), None)
    return {"none": None, "deepseek_r1": _THINK, "qwen3": _THINK, "mistral": _MISTRAL_THINK}[name]


def find_call_format(name: str, template: str) -> CallFormat | None:
    mistral = MISTRAL_NAMED if ARGS in template else MISTRAL
    if name != "auto":
        return {"none": None, "hermes": HERMES, "llama3_json": LLAMA, "mistral": mistral}[name]
    if HERMES.opening in template:
        # Qwen3-Coder and GLM put XML between the same tags.
        return None if re.search("<function=|<arg_key>", template) else HERMES
    if mistral.opening in template:
        return mistral
    return LLAMA if "ipython" in template and "parameters" in template else None
