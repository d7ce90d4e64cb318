"""Rewrites a custom tool's Lark grammar, so that it can stand inside a call."""

import json
import re
from graphlib import CycleError, TopologicalSorter

from treadle.text.structured.checking import cannot_enforce
from treadle.text.structured.shapes import literal

_ESCAPES = {'"': r'\\"', "\\": r"\\\\", "\n": r"\\n", "\r": r"\\r", "\t": r"\\t"}
_STRING = r'"(?:\\.|[^"\\\n])*"'
_LARK_TOKEN = re.compile(
    r"(?P<comment>(?://|#).*|%llguidance\s*\{\s*\}|->\s*\w+)"
    rf"|(?P<low>{_STRING})\s*\.\.\s*(?P<high>{_STRING})"
    rf"|(?P<string>{_STRING})(?P<any_case>i?)"
    r"|/(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[a-z]*)"
    r"|%import\s+common\s*(?:\.(?P<name>\w+)(?:\s*->\s*(?P<alias>\w+))?|\((?P<names>[^)]*)\))"
    r"|(?P<unknown>%(?!ignore|llguidance)\w+|~(?!\s*\d))"
    r"|^[ \t]*[?!]?(?P<defined>[A-Za-z_][\w-]*)[ \t]*:"
    r"|(?P<only_in_rules>%\w+|[<@:.]\D|^\w+[\[.])"
    r"|(?P<used>[A-Za-z_][\w-]*)",
    re.MULTILINE,
)
_REGEX_TOKEN = re.compile(
    r"\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\{[\d, ]+\}|\\[AzbB]|[()|*+?^$]"
    r"|(?P<atom>\[\^?\]?(?:\\.|\[:\^?\w+:\]|[^\]\\])*\]"
    r"|\\[xupP]\{[^}]*\}|\\x\w\w|\\u\w{4}|\\[pP]\w|\\.|.)",
    re.DOTALL,
)
_REST_OF_LINE = re.compile(r"(?<!\\)(\.|\[\^(\\r)?\\n(\\r)?\])[*+]\)*$")
_TERMINAL = re.compile(r"_?[A-Z]")
# Those of Lark's common terminals that may hold a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}


def as_terminals(lark: str, prefix: str) -> tuple[str, str] | None:
    """The name of one terminal for the whole grammar, and its definitions, unless it is recursive.

    llguidance's lexer never goes back. So between two terminals it cannot tell the escapes \\n and
    \\" apart, nor the input's last characters from the tag after them. Within one it can.
    """
    names: dict[str, str] = {}
    uses: dict[str, set[str]] = {}
    is_regular, current = True, ""

    def renamed(name: str) -> str:
        return names.setdefault(name, f"{prefix}_{len(names)}")

    def rewrite(token: re.Match[str]) -> str:
        nonlocal is_regular, current
        is_regular &= not (token["only_in_rules"] or token["unknown"])
        if token["defined"]:
            current = token["defined"]
            return f"{renamed(current)}:"
        if token["used"]:
            uses.setdefault(current, set()).add(token["used"])
            return renamed(token["used"])
        if imports := _imports(token):
            return "\n".join(f"%import common.{name} -> {renamed(to)}" for name, to in imports)
        return "" if token["comment"] else token[0]

    definitions = _LARK_TOKEN.sub(rewrite, lark)
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return None
    return (renamed("start"), definitions) if is_regular else None


def check_line_ends(lark: str, field: str) -> None:
    """Refuses a grammar whose terminals would keep the model on one line of a JSON string for ever.

    After /.+/ the lexer takes the backslash of \\n for that of \\", and then finds no way on.
    """
    is_open = has_newline = in_terminal = is_last = False
    for token in _LARK_TOKEN.finditer(lark):
        imported = [_COMMON.get(name, "") for name, _ in _imports(token)]
        if token["defined"] or imported or token["only_in_rules"] or not in_terminal:
            is_open |= is_last  # or else the terminal goes on
        if token["defined"]:
            in_terminal = bool(_TERMINAL.match(token["defined"]))
        patterns = [token["regex"] or "", *imported]
        ends_open = "s" not in (token["flags"] or "") and any(map(_REST_OF_LINE.search, patterns))
        if not token["comment"]:
            is_last = ends_open
        has_newline |= not ends_open and r"\n" in "".join([token["string"] or "", *patterns])
    if has_newline and (is_open or is_last):
        cause = (
            "it is recursive, so a terminal that runs to the end of a line must hold the newline"
        )
        raise cannot_enforce(field, rf"{cause} too, as /.+\n/ does")


def in_json_string(lark: str, field: str) -> str:
    """The grammar of the same texts as JSON escapes them, without the quotes around them."""

    def rewrite(token: re.Match[str]) -> str:
        if token["unknown"]:
            raise cannot_enforce(field, f"{token['unknown']} is not supported in a tool's grammar")
        if token["low"]:
            low, high = (rf"\u{ord(_string(token[end])):04x}" for end in ("low", "high"))
            return f"/{_regex(f'[{low}-{high}]')}/"
        if token["string"]:
            escaped = json.dumps(_string(token["string"]), ensure_ascii=False)[1:-1]
            return literal(escaped) + token["any_case"]
        if token["regex"]:
            return f"/{_regex(token['regex'], token['flags'])}/{token['flags']}"
        return "\n".join(_imported(*names) for names in _imports(token)) or token[0]

    try:
        return _LARK_TOKEN.sub(rewrite, lark)
    except (ValueError, TypeError):
        raise cannot_enforce(field, "one of its strings is malformed") from None


def _string(token: str) -> str:
    text: str = json.loads(re.sub(r"\\x|(\\.)", lambda escape: escape[1] or r"\u00", token))
    return text


def _imports(token: re.Match[str]) -> list[tuple[str, str]]:
    """Each common terminal that it imports, and the name that it gives it."""
    names = re.findall(r"\w+", token["name"] or token["names"] or "")
    return [(name, token["alias"] or name) for name in names]


def _imported(name: str, alias: str) -> str:
    if name in _COMMON:
        return f"{alias}: /{_regex(_COMMON[name])}/"
    return f"%import common.{name} -> {alias}"


def _regex(pattern: str, flags: str = "") -> str:
    """Each character that JSON escapes is taken out of each class, and offered as its escape."""
    dot = r"[\s\S]" if "s" in flags or re.search(r"\(\?[a-z]*s", pattern) else r"[^\n]"

    def rewrite(token: re.Match[str]) -> str:
        if not (atom := dot if token["atom"] == "." else token["atom"]):
            return token[0]
        if len(atom) == 1:
            return f"(?:{_ESCAPES[atom]})" if atom in _ESCAPES else atom
        escapes = [escape for char, escape in _ESCAPES.items() if _matches(atom, char)]
        return "(?:" + "|".join([rf'[{atom}&&[^"\\\x00-\x1f]]', *escapes]) + ")"

    return _REGEX_TOKEN.sub(rewrite, pattern)


def _matches(atom: str, char: str) -> bool:
    """No is the safe answer, and is given for the classes that Python reads differently."""
    if re.search(r"\[:|&&|--|~~|\|\||^\[\[", atom):
        return False
    try:
        return re.fullmatch(atom, char) is not None
    except re.error:
        return False
