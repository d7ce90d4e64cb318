"""One backend's hooks and kernels, compared with the contract before any of them is called."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import pluggy

from treadle.backend import CONTRACT_VERSION, Op, Probe, Unavailable
from treadle.backend.hooks import PROJECT, Hooks
from treadle.errors import TreadleError, describe
from treadle.runtime.discovery import import_backend

_PAIRED_HOOKS = (
    ("treadle_weight_loader", "treadle_matmul"),
    ("treadle_cache_ops", "treadle_attention"),
    ("treadle_attention", "treadle_cache_ops"),
)


@dataclass(frozen=True)
class Plugin:
    name: str
    hooks: Hooks
    probe: Probe
    supplied: frozenset[str] = frozenset()  # the names of its hooks
    options: Mapping[str, str] = field(default_factory=dict)  # its keys, and their help

    def explain(self, problem: Unavailable) -> str:
        part = f"{self.name} backend" + (f"'s {problem.tier} tier" if problem.tier else "")
        return f"The {part} cannot be used: {problem.reason}. {problem.remedy}".rstrip()


def load_plugin(
    name: str, implementation: object = None, options: Mapping[str, str] | None = None
) -> Plugin:
    """A backend that cannot be loaded has no devices, and its probe says why."""
    # A manager each: hooks from two backends must never mix.
    manager = pluggy.PluginManager(PROJECT)
    declared: dict[str, str] = {}
    try:
        manager.register(implementation or import_backend(name), name)
        declared = dict(_call_early(manager, "treadle_options") or {})
        own = {key: value for key, value in (options or {}).items() if key in declared}
        probe = _call_early(manager, "treadle_probe", options=own)
        _check_contract(manager, probe)
        manager.add_hookspecs(Hooks)
    except (Exception, SystemExit) as error:
        probe = Probe(contract_version=CONTRACT_VERSION, unavailable=(as_unavailable(error),))
    supplied = frozenset(key for key, hook in vars(manager.hook).items() if hook.get_hookimpls())
    return Plugin(name, cast(Hooks, manager.hook), probe, supplied, declared)


def as_unavailable(error: BaseException, tier: str | None = None) -> Unavailable:
    reason = str(error) if isinstance(error, SkewError) else describe(error)
    remedy = "Install a version of it that was made for this Treadle, or use another --backend."
    if isinstance(error, TreadleError):
        remedy = ""  # it states its own
    return Unavailable(reason=reason.rstrip("."), remedy=remedy, tier=tier, broken=True)


def _call_early(manager: pluggy.PluginManager, name: str, **arguments: object) -> Any:
    """Before the other hooks are checked, since another version explains their differences."""
    if hook := getattr(manager.hook, name, None):
        check_hook(name, hook.get_hookimpls()[0].argnames)
        return next(iter(hook(**arguments)), None)
    return None


def _check_contract(manager: pluggy.PluginManager, probe: object) -> None:
    if not isinstance(probe, Probe):
        raise SkewError("it has no treadle_probe that returns a Probe")
    if probe.contract_version != CONTRACT_VERSION:
        raise SkewError(
            f"it was written for contract version {probe.contract_version}, "
            f"and this Treadle has version {CONTRACT_VERSION}"
        )
    for op in (op for device in probe.devices for op in device.ops or ()):
        if not (isinstance(op, type) and issubclass(op, Op)):
            raise SkewError(f"it declares {op!r:.40} among its ops, which is no class of op")
    supplied = vars(manager.hook)
    if "treadle_compile" not in supplied and any(device.ops for device in probe.devices):
        raise SkewError("it declares ops, and has no treadle_compile")
    for name, hook in supplied.items():
        for implementation in hook.get_hookimpls():
            # An optional hook is one that only a later Treadle may know.
            if hasattr(Hooks, name) or not implementation.optionalhook:
                check_hook(name, implementation.argnames)
    for name, partner in _PAIRED_HOOKS:
        if name in supplied and partner not in supplied:
            raise SkewError(f"it has {name} without {partner}, which shares its layout")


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
