"""Compares a plugin's hooks and kernels with the contract, before any of them is called."""

import inspect
from collections.abc import Iterable, Sequence

from treadle.backend.hooks import Hooks


class SkewError(Exception):
    """The plugin and the core disagree. The message is a clause: "its matmul takes ..."."""


def check_hook(name: str, arguments: Sequence[str]) -> None:
    if not name.startswith("treadle_") or not hasattr(Hooks, name):
        raise SkewError(f"it has a hook {name}, which the contract does not")
    offered = _parameters(getattr(Hooks, name))
    if not set(arguments) <= set(offered):
        raise _mismatch(name, arguments, offered)


def check_kernel(name: str, kernel: object, protocol: type) -> None:
    for member, declared in vars(protocol).items():
        if member == "__call__":
            _check_call(name, kernel, _parameters(declared))
        elif not member.startswith("_"):
            if not hasattr(kernel, member):
                raise SkewError(f"its {name} has no {member}, which {protocol.__name__} requires")
            if callable(declared):
                _check_call(f"{name}.{member}", getattr(kernel, member), _parameters(declared))


def _check_call(name: str, function: object, passed: Sequence[str]) -> None:
    if not callable(function):
        raise SkewError(f"its {name} is a {type(function).__name__}, which cannot be called")
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # a native function may have none; the self-test calls it
    try:
        signature.bind(*passed)
    except TypeError:
        # Names only, since a default may be a tensor.
        raise _mismatch(name, signature.parameters, passed) from None


def _parameters(method: object) -> list[str]:
    return list(inspect.getfullargspec(method).args[1:])


def _mismatch(name: str, taken: Iterable[str], passed: Iterable[str]) -> SkewError:
    return SkewError(
        f"its {name} takes ({', '.join(taken)}), and the contract passes ({', '.join(passed)})"
    )
