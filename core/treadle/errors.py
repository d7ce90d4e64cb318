"""Errors whose message is meant for the user: one line with the cause and the remedy."""

import re

# A printed tensor or array, a list of floats, or a list of integers too long to be a shape.
_VALUES = re.compile(
    r"(\b(tensor|array)\(\s*([-\[\d]|nan|inf)"
    r"|\[[\[\s]*-?(\d+\.\d*(e[-+]?\d+)?|\d+e[-+]\d+|nan|inf)[,\s\]]"
    r"|\[([\[\s]*-?\d+[,\s\]]+){9}).*",
    re.DOTALL,
)


class TreadleError(Exception):
    """Something that the user can put right."""


class InvalidRequestError(TreadleError, ValueError):
    """A request that cannot be served as written. `field` names the parameter at fault."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


def describe(error: BaseException) -> str:
    """One short line, since other libraries' messages can run to pages of tensor values."""
    if isinstance(error, TreadleError):
        return _without_values(str(error))
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {_without_values(first_line[:1000])[:300]}"


def _without_values(message: str) -> str:
    return _VALUES.sub("<values omitted>", message)
