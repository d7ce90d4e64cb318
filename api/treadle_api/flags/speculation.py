"""vLLM's flags for speculation. They once had no effect here, so no value of theirs is an error."""

from argparse import SUPPRESS
from collections.abc import Iterator
from typing import Any

from treadle_api.flags import values
from treadle_api.flags.flag import Flag, Merge

_CONFIG = "speculative-config"
# Each of these stands for one key of --speculative-config.
_KEYS = {
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": "num_speculative_tokens",
    "num-speculative-tokens": "num_speculative_tokens",
}
_DRAFT_METHODS = ("draft_model", "draft")  # vLLM's name, and that of --speculative-method
_MOST_TOKENS = 1000
_WHAT_COUNTS = f"only method, model and a num_speculative_tokens from 1 to {_MOST_TOKENS} do"


def speculation_flags() -> Iterator[Flag]:
    yield Flag(
        f"--{_CONFIG}", "-sc", dest=_CONFIG, help=SUPPRESS, action=Merge, type=values.json_value
    )
    for name in _KEYS:
        yield Flag(f"--{name}", dest=name, help=SUPPRESS)


def translate_speculation(given: dict[str, Any]) -> Iterator[str]:
    """Adds the settings that these stand for, unless they were given. Yields lines for the log."""
    wishes = given.get(_CONFIG, {})
    if not isinstance(wishes, dict):
        yield f"--{_CONFIG} has no effect: it is not a JSON object"
        wishes = {}
    wishes = wishes | {key: given[name] for name, key in _KEYS.items() if name in given}
    method, model = wishes.pop("method", None), wishes.pop("model", None)
    model = given.pop("speculative_model", model)
    if method == "ngram" or model in ("ngram", "[ngram]"):
        given.setdefault("speculative_method", "ngram")
    elif model and method in (None, *_DRAFT_METHODS):
        given["speculative_model"] = str(model)
    elif method in _DRAFT_METHODS:
        yield f"The speculative method {method!r} has no effect: no model is named. Give one"
    elif method and not str(method).endswith("mtp"):  # auto takes a prediction head anyway
        yield f"The speculative method {method!r:.40} has no effect: use ngram, draft_model or mtp"
    if "speculative_model" in given and given.get("speculative_method") in ("ngram", "mtp", "off"):
        yield f"--speculative-model has no effect: the method is {given['speculative_method']}"
    count = values.json_value(str(wishes.get("num_speculative_tokens")))
    if type(count) is int and 1 <= count <= _MOST_TOKENS:
        given["num_speculative_tokens"] = count
        del wishes["num_speculative_tokens"]
    for key in wishes:
        yield f"--{_CONFIG}.{key:.40} has no effect: {_WHAT_COUNTS}"
