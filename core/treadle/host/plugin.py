"""One backend's hooks, checked against the contract."""

from dataclasses import dataclass
from typing import cast

import pluggy

from treadle.backend import CONTRACT_VERSION, Probe, Unavailable
from treadle.backend.hooks import PROJECT, Hooks
from treadle.errors import TreadleError, describe
from treadle.host.discovery import import_backend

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


def load_plugin(name: str, implementation: object = None) -> Plugin:
    """A backend that cannot be loaded has no devices, and its probe says why."""
    # A manager each: hooks from two backends must never mix.
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Hooks)
    hooks = cast(Hooks, manager.hook)
    try:
        manager.register(implementation or import_backend(name), name)
        probe = hooks.treadle_probe()
        _check_contract(manager, probe)
    except Exception as error:
        broken = Unavailable(
            reason=describe(error).rstrip("."),
            remedy="Install a version of it that was made for this Treadle.",
        )
        probe = Probe(contract_version=CONTRACT_VERSION, unavailable=(broken,))
    return Plugin(name, hooks, probe)


def _check_contract(manager: pluggy.PluginManager, probe: Probe | None) -> None:
    if not isinstance(probe, Probe):
        raise TreadleError("it has no treadle_probe that returns a Probe")
    if probe.contract_version != CONTRACT_VERSION:
        raise TreadleError(
            f"it was written for contract version {probe.contract_version}, "
            f"and this Treadle has version {CONTRACT_VERSION}"
        )
    manager.check_pending()
    supplied = {name for name, hook in vars(manager.hook).items() if hook.get_hookimpls()}
    for hook, partner in _PAIRED_HOOKS:
        if hook in supplied and partner not in supplied:
            raise TreadleError(f"it has {hook} without {partner}, which shares its layout")
