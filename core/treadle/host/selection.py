"""Chooses the backend, device and tier with the highest score that meets the settings."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from treadle.backend import Device, Unavailable
from treadle.config import EngineConfig
from treadle.errors import TreadleError
from treadle.host.discovery import installed_backends
from treadle.host.plugin import Plugin, load_plugin

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    plugin: Plugin
    device: Device
    reason: str


def load_plugins(backend: str) -> list[Plugin]:
    names = installed_backends()
    if backend == "auto":
        return [load_plugin(name) for name in names]
    if backend not in names:
        raise TreadleError(
            f"No backend named {backend!r} is installed. Use one of: auto, {', '.join(names)}."
        )
    return [load_plugin(backend)]


def choose_backend(config: EngineConfig, plugins: Sequence[Plugin]) -> Choice:
    """An explicit setting that cannot be met is an error, never a quiet fallback."""
    for plugin in plugins:
        for problem in plugin.probe.unavailable:
            if problem.tier is None and not plugin.probe.devices:
                if config.backend != "auto":
                    raise TreadleError(_explain(plugin, problem))
                _log.warning("%s", _explain(plugin, problem))

    options = [
        (plugin, device)
        for plugin in plugins
        for device in plugin.probe.devices
        if device.score > 0 or "auto" not in (config.backend, config.device)
    ]
    if not options:
        raise TreadleError("No backend offers a device. Name one with --backend and --device.")
    demands: list[tuple[str, str, Callable[[Device], Iterable[str]]]] = [
        ("--device", config.device, lambda device: (device.name, device.name.partition(":")[0])),
        ("--cpu-isa", config.cpu_isa, lambda device: (device.tier,)),
        ("--load-in-low-bit", config.load_in_low_bit, lambda device: device.formats),
        ("--kv-cache-dtype", config.cache_dtype, lambda device: device.cache_dtypes),
    ]
    for flag, wanted, offered_by in demands:
        offered = dict.fromkeys(value for _, device in options for value in offered_by(device))
        if wanted != "auto" and wanted not in offered:
            problems = (p for plugin in plugins for p in plugin.probe.unavailable)
            why = next((f": {p.reason}" for p in problems if p.tier == wanted), "")
            raise TreadleError(
                f"{flag} {wanted} is not available here{why}. Use one of: {', '.join(offered)}."
            )
        options = [option for option in options if wanted in ("auto", *offered_by(option[1]))]

    plugin, device = max(options, key=lambda option: option[1].score)
    for problem in plugin.probe.unavailable:
        if problem.tier:
            _log.info("Not using the %s tier: %s", problem.tier, problem.reason)
    return Choice(plugin, device, _reason(config, options))


def _explain(plugin: Plugin, problem: Unavailable) -> str:
    return f"The {plugin.name} backend cannot be used: {problem.reason}. {problem.remedy}"


def _reason(config: EngineConfig, options: list[tuple[Plugin, Device]]) -> str:
    if config.cpu_isa != "auto":
        return "set by --cpu-isa"
    return "the highest score of " + ", ".join(f"{p.name}/{d.tier} {d.score}" for p, d in options)
