"""A flag as data, so that the command line and a config file are read by one table."""

import json
import re
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from treadle import TreadleError
from treadle.config import merged
from treadle_api.flags import values

_DOTTED = re.compile(r"(--[\w-]+|-[a-z]c)\.([^=\s]+?)(\+?)(?:=(.*))?", re.DOTALL)


class Flag:
    def __init__(self, *names: str, **options: Any) -> None:
        """Takes what argparse's `add_argument` does."""
        self.names = names
        self.options = options
        self.dest: str = options.get("dest") or names[0].removeprefix("--").replace("-", "_")


class Merge(Action):
    """Each use of a flag that takes a JSON object adds to the earlier ones."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, name: str | None = None
    ) -> None:
        # What is not an object is kept, and its setting refuses it.
        if isinstance(earlier := getattr(namespace, self.dest, {}), dict):
            setattr(
                namespace, self.dest, merged(earlier, value) if isinstance(value, dict) else value
            )


JSON_OBJECT: dict[str, Any] = {"action": Merge, "type": values.json_text, "metavar": "JSON"}


def in_one_spelling(arguments: Iterable[str]) -> Iterator[str]:
    """Dashes for a name's underscores, and vLLM's `--flag.a.b 1` as `--flag={"a": {"b": 1}}`."""
    remaining = iter(arguments)
    for argument in remaining:
        if not (match := _DOTTED.fullmatch(argument)):
            yield with_dashes(argument)
            continue
        name, keys, is_list, text = match.groups()
        if text is None and (text := next(remaining, None)) is None:
            raise TreadleError(f"{argument} has no value. Give one after it.")
        value = text.split(",") if is_list else values.json_value(text)
        yield f"{with_dashes(name)}={json.dumps(nested(keys.split('.'), value))}"


def nested(keys: list[str], value: Any) -> Any:
    for key in reversed(keys):
        value = {key: value}
    return value


def with_dashes(argument: str) -> str:
    """`--max_model_len=4_096` as `--max-model-len=4_096`. Any other argument is left alone."""
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value
