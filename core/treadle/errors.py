"""Errors whose message is meant for the user: one line with the cause and the remedy."""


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
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
