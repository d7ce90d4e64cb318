"""Reads a call's arguments in any notation, and gives them on as JSON while they come.

Arguments that are cut short or damaged are given as far as they go and are never mended, so a
client cannot take them for whole ones.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from treadle.text.markup.formats import CallFormat, Keywords, Tags, words
from treadle.text.markup.parameters import Schema, is_bare, property_of, type_of, types_of
from treadle.text.markup.reader import SPACE, Give, Reader, Waiting

_QUOTES = ('"""', "'''", '"', "'")
_AFTER_VALUE = ",:)]}"
_BARE_KEY = re.compile(r"[^:=,)\]}<\n]*")
_BARE_VALUE = re.compile(r"[^,)\]}<\n]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})')
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]")


def read_arguments(reader: Reader, give: Give, format: CallFormat, schema: Schema) -> Waiting[None]:
    """In any notation, a JSON object may stand for the arguments."""
    notation, stops = format.arguments, block_markers(format)
    if isinstance(notation, Tags) and not (yield from reader.is_next("{")):
        yield from _TagReader(reader, give, format, notation, schema).read()
    elif not isinstance(notation, Keywords):
        yield from read_json(reader, give, stops)
    elif (yield from reader.take("(")) and (yield from reader.is_next("{")):
        yield from read_json(reader, give, stops)
        yield from reader.take(")")
    else:
        yield from reader.take("{")
        yield from _read_keywords(reader, give, notation, stops)


def block_markers(format: CallFormat) -> tuple[str, ...]:
    """Damage to a call ends at one of these."""
    return tuple(filter(None, (format.closing, format.end, format.opening.strip())))


def read_json(reader: Reader, give: Give | None, stops: tuple[str, ...]) -> Waiting[None]:
    """Reads from "{" to its match. Without `give`, the text stays in the reader."""
    yield from reader.run(SPACE)
    if give:
        reader.cut()
    depth = 0
    while (found := (yield from reader.until(*stops, *'"{}[]', give=give))) not in ("", *stops):
        reader.at += 1
        depth += (found in "{[") - (found in "}]")
        is_sound = found != '"' or (yield from _json_string(reader, give, stops))
        if give:
            give(reader.cut())
        if depth == 0 or not is_sound:
            return


def _json_string(reader: Reader, give: Give | None, stops: tuple[str, ...]) -> Waiting[bool]:
    while found := (yield from reader.until('"', "\\", *stops, give=give)):
        if found in stops:
            if not (yield from _string_ends_well(reader, '"', "\\")):
                return False
            stops = ()
        reader.at += 1
        if found == '"':
            return True
        if found == "\\":
            escaped = yield from reader.peek()
            reader.at += len(escaped)
    return False


def _string_ends_well(reader: Reader, quote: str, escape: str) -> Waiting[bool]:
    """Looks ahead, to tell a marker in a string from one that follows a stray quote."""
    start = reader.at
    while (found := (yield from reader.until(quote, escape))) and found == escape:
        reader.at += 1
        escaped = yield from reader.peek()
        reader.at += len(escaped)
    reader.at += len(found)
    is_well = bool(found) and (yield from _value_ends(reader))
    reader.at = start
    return is_well


def _value_ends(reader: Reader) -> Waiting[bool]:
    start = reader.at
    yield from reader.run(SPACE)
    following, reader.at = (yield from reader.peek()), start
    return following in _AFTER_VALUE


def _read_keywords(
    reader: Reader, give: Give, notation: Keywords, stops: tuple[str, ...]
) -> Waiting[None]:
    """From after the opening bracket. Nested values may be in the same notation, or in JSON."""
    give("{")
    closings, comma, is_key = ["}"], "", True
    while closings:
        yield from reader.run(SPACE)
        reader.cut()
        char = yield from reader.peek()
        if not char or (yield from _first_seen(reader, stops)):
            return
        if char in ")]}":
            give(closings.pop())
            comma = ""
        elif char == ",":
            comma, is_key = ", ", closings[-1] == "}"
        elif char in ":=":
            give(": ")
            is_key = False
        else:
            give(comma)
            comma = ""
            if char not in "([{":
                yield from _keyword_value(reader, give, notation, stops, is_key)
                continue
            is_key = char == "{"
            give("{" if is_key else "[")
            closings.append("}" if is_key else "]")
        reader.at += 1


def _keyword_value(
    reader: Reader, give: Give, notation: Keywords, stops: tuple[str, ...], is_key: bool
) -> Waiting[None]:
    if not (quote := (yield from _first_seen(reader, (notation.quote, *_QUOTES)))):
        reader.at += 1
        yield from reader.run(_BARE_KEY if is_key else _BARE_VALUE)
        word = reader.cut().strip()
        return give(_dumps(word) if is_key else _typed(word, {""}, may_be_quoted=False))

    def give_text(text: str) -> None:
        give(_dumps(text)[1:-1])

    escape = "" if quote == notation.quote else "\\"
    reader.at += len(quote)
    reader.cut()
    give('"')
    while found := (yield from reader.until(quote, escape, *stops, give=give_text)):
        if found == escape:
            give_text((yield from _escaped(reader)))
        elif found == quote:
            reader.at += len(quote)
            # Templates that write Python often leave the apostrophe in "it's" as it is.
            if not escape or (yield from _value_ends(reader)):
                return give('"')
        elif (yield from _string_ends_well(reader, quote, escape)):
            stops = ()
        else:
            break
    return None


def _first_seen(reader: Reader, literals: tuple[str, ...]) -> Waiting[str]:
    for literal in filter(None, literals):
        if (yield from reader.sees(literal)):
            return literal
    return ""


def _escaped(reader: Reader) -> Waiting[str]:
    """Takes away the escape at the reader's start, and returns what it stands for."""
    text = yield from _one_escape(reader)
    if _HIGH_SURROGATE.match(text) and (yield from reader.sees("\\u")):
        text += yield from _one_escape(reader)
    reader.cut()
    if _ESCAPE.sub("", text):
        return "'" if text == "\\'" else text
    value: str = json.loads('"' + text.replace("\\x", "\\u00") + '"')
    return value.encode(errors="replace").decode()  # no reply can carry half of a surrogate pair


def _one_escape(reader: Reader) -> Waiting[str]:
    start = reader.at
    reader.at += 1
    kind = yield from reader.peek()
    reader.at += len(kind)
    for _ in range({"u": 4, "x": 2}.get(kind, 0)):
        digit = yield from reader.peek()
        reader.at += bool(digit) and digit in "0123456789abcdefABCDEF"
    return reader.text[start : reader.at]


def read_only_string(reader: Reader, give: Give) -> Waiting[None]:
    """From `{"input": "..."}` to the text itself. Anything else is given as it is."""
    if (yield from reader.take('{"')):
        yield from reader.until('"')
        if (yield from reader.take('":"')):
            reader.cut()
            while (yield from reader.until("\\", '"', give=give)) == "\\":
                give((yield from _escaped(reader)))
            if (yield from reader.take('"}', or_its_start=True)):
                reader.cut()
    yield from reader.until(give=give)


class _TagReader:
    def __init__(
        self, reader: Reader, give: Give, format: CallFormat, tags: Tags, schema: Schema
    ) -> None:
        self._reader = reader
        self._give = give
        self._format = format
        self._tags = tags
        self._schema = schema
        self._tail = format.after_arguments + format.after + format.closing
        self._key_text = re.compile(rf"[^\n<{re.escape(tags.after_key.strip()[:1])}]*")

    def read(self) -> Waiting[None]:
        reader, tags, comma = self._reader, self._tags, ""
        self._give("{")
        while key := (yield from self._key()):
            yield from reader.skip(tags.after_key[len(tags.after_key.rstrip()) :])
            reader.cut()
            self._give(f"{comma}{_dumps(key)}: ")
            comma = ", "
            if not (yield from self._value(key)):
                return
        if not (yield from self._is_cut_in_key()):
            self._give("}")

    def _is_cut_in_key(self) -> Waiting[bool]:
        reader, start = self._reader, self._reader.at
        if (yield from reader.take(self._tags.before_key, or_its_start=True)):
            yield from reader.run(self._key_text)
            is_key = yield from reader.take(self._tags.after_key, or_its_start=True)
            if is_key and not (yield from reader.peek()) and reader.is_cut_short:
                return True
        reader.at = start
        return False

    def _key(self) -> Waiting[str]:
        reader, start = self._reader, self._reader.at
        if (yield from reader.take(self._tags.before_key)):
            key = yield from reader.run(self._key_text)
            if key.strip() and (yield from reader.take(self._tags.after_key)):
                return key.strip()
        reader.at = start
        return ""

    def _value(self, key: str) -> Waiting[bool]:
        """Whether it is whole. A string is given as it comes, and anything else once it is."""
        choices = property_of(self._schema, key) or [{}]
        types, may_be_quoted = types_of(choices), not is_bare(choices)
        if types == {"string"} and not may_be_quoted:
            self._give('"')
            is_whole = yield from self._text(lambda text: self._give(_dumps(text)[1:-1]))
            self._give('"' if is_whole else "")
        else:
            held: list[str] = []
            is_whole = yield from self._text(held.append)
            text = "".join(held)
            self._give(_typed(text, types, may_be_quoted) if is_whole else _dumps(text)[:-1])
        return is_whole

    def _text(self, give: Give) -> Waiting[bool]:
        reader, tags = self._reader, self._tags
        padding = tags.after_value[: -len(tags.after_value.lstrip())]
        markers = [tags.after_value.strip(), *words(self._tail)[:1]]
        ends = [padding + marker for marker in markers] + markers
        ends += [padding + tags.before_key] if padding else []
        while (yield from reader.until(*ends, give=give)):
            if (yield from self._ends_value()):
                return True
            reader.at += 1
        return not reader.is_cut_short

    def _ends_value(self) -> Waiting[bool]:
        """A value may hold tags, and a model may forget one, so what follows decides."""
        reader, tags, start = self._reader, self._tags, self._reader.at
        if (yield from reader.take(tags.after_value)):
            for following in (tags.before_key, *words(self._tail)[:1], self._format.closing):
                if following and (yield from reader.is_next(following, or_its_start=True)):
                    return True
            is_end = False
        elif key := (yield from self._key()):
            is_end = property_of(self._schema, key) is not None
        else:
            is_end = (yield from reader.take(self._tail)) and (
                yield from reader.is_next(self._format.opening, or_its_start=True)
            )
        reader.at = start
        return is_end


def _typed(text: str, types: set[str], may_be_quoted: bool) -> str:
    """Bare text as JSON: a string, unless it reads as a value of another type that may be there."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = _value_of(_CONSTANTS.get(text.strip(), text.strip()))
        kind = type_of(value)
        fits = may_be_quoted if kind == "string" else kind in types or "string" not in types
        if fits:
            # Encoding refuses half of a surrogate pair.
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return _dumps(text)


def _value_of(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        return ast.literal_eval(text)  # some templates print a list as Python does


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
