"""Ranks the backends, devices and tiers that meet the settings by their scores."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from treadle.backend import ALL_FORMATS, BASIC_OPS, WEIGHT_FORMATS, Device, NumaNode, Op
from treadle.config import EngineConfig
from treadle.errors import TreadleError
from treadle.runtime.discovery import installed_backends
from treadle.runtime.kernels import WIDENED_FORMAT, declared_ops
from treadle.runtime.plugins import Plugin, load_plugin

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    plugin: Plugin
    device: Device
    cache_dtype: str
    reason: str


def load_plugins(backend: str, options: Mapping[str, str] | None = None) -> list[Plugin]:
    names = installed_backends()
    if backend != "auto" and backend not in names:
        raise TreadleError(
            f"No backend named {backend!r} is installed. Use one of: auto, {', '.join(names)}."
        )
    return [load_plugin(name, options=options) for name in names if backend in ("auto", name)]


def rank_backends(
    config: EngineConfig,
    plugins: Sequence[Plugin],
    formats: Sequence[str] = (),
    ops: Set[type[Op]] = frozenset(),
) -> list[Choice]:
    """Best first. An explicit setting that cannot be met is an error, never a quiet fallback.

    A device that declares all of `ops` comes before one that would have to interpret them.
    """
    offers = [
        (plugin, device)
        for plugin in usable_plugins(config, plugins)
        for device in plugin.probe.devices
        if device.score > 0 or "auto" not in (config.backend, config.device)
    ]
    if not offers:
        why = _why_not(plugins, config.backend)
        raise TreadleError(
            f"No backend offers a device.{why} Name one with --backend and --device."
        )
    demands: list[tuple[str, tuple[str, ...], Callable[[Device], Iterable[str]]]] = [
        ("--device", config.devices, device_names),
        ("--cpu-isa", (config.cpu_isa,), lambda device: (device.tier,)),
        *(
            (_what_asks_for(format, config), _will_do_for(format), lambda device: device.formats)
            for format in formats or (config.load_in_low_bit,)
        ),
        ("--kv-cache-dtype", config.cache_dtypes, lambda device: device.cache_dtypes),
    ]
    for flag, accepted, offered_by in demands:
        if (wanted := accepted[0]) == "auto":
            continue
        offered = dict.fromkeys(value for _, device in offers for value in offered_by(device))
        if flag == "--device":  # every card in a list must be there
            wanted = next((name for name in accepted if name not in offered), wanted)
        if wanted not in offered and (flag == "--device" or offered.keys().isdisjoint(accepted)):
            problems = (p for plugin in plugins for p in plugin.probe.unavailable)
            why = next((f": {p.reason}" for p in problems if p.tier == wanted), "")
            more = _why_not(plugins, wanted.partition(":")[0]) if flag == "--device" else ""
            raise TreadleError(
                f"{flag} {wanted} is not available here{why}.{more} "
                f"Use one of: {', '.join(offered)}."
            )
        offers = [offer for offer in offers if set(accepted).intersection(offered_by(offer[1]))]

    cache_dtypes = config.cache_dtypes
    # Not for the other formats, whose results must stay what they were.
    traits = [ALL_FORMATS[format] for format in formats]
    takes_int16 = any(each.is_rotated or each.has_units for each in traits)
    if takes_int16 and config.kv_cache_dtype == config.dtype == "auto":
        cache_dtypes = ("int16", *cache_dtypes)
        if "rot_int4" in formats:  # beside which its error is nothing
            cache_dtypes = ("rot_int8", *cache_dtypes)

    later_ops = ops - BASIC_OPS
    offers.sort(key=lambda offer: (not later_ops <= declared_ops(offer[1]), -offer[1].score))
    if config.pipeline_parallel_size > 1:  # which only cards can meet
        offers.sort(key=lambda offer: not is_card(offer[1]))
    for problem in offers[0][0].probe.unavailable:
        if problem.tier and not problem.broken:
            _log.info("Not using the %s tier: %s", problem.tier, problem.reason)
    return [
        Choice(
            plugin,
            device,
            next(dtype for dtype in cache_dtypes if dtype in device.cache_dtypes),
            _reason(config, offers[rank:]),
        )
        for rank, (plugin, device) in enumerate(offers)
    ]


def like_cards(ranked: Sequence[Choice], best: Choice) -> list[Choice]:
    """The cards that are as good as this one: by kind and not by score, which may differ."""

    def kind(choice: Choice) -> tuple[str, str, str]:
        return choice.plugin.name, choice.device.tier, device_names(choice.device)[1]

    return [choice for choice in ranked if kind(choice) == kind(best)]


def choose_cards(config: EngineConfig, ranked: Sequence[Choice], best: Choice) -> list[Choice]:
    """Those of one engine, in the order of its layers."""
    cards, named = like_cards(ranked, best), config.devices
    if len(named) > config.cards:
        raise TreadleError(
            f"--device lists {len(named)} cards, and an engine takes {config.cards}. Give "
            f"--pipeline-parallel-size {len(named)} to split the model among them, or "
            "--data-parallel-size for several engines."
        )
    if config.cards == 1:
        return [best]
    if len(cards) < config.cards:
        found = ", ".join(card.device.name for card in cards)
        remedy = "List them, as in --device xpu:0,xpu:1" if ":" in config.device else "Lower it"
        if config.pipeline_parallel_size == 1:
            remedy += ", or give --device cpu to split the model among NUMA nodes"
        raise TreadleError(
            f"{config.split_flags} needs {config.cards} GPUs of one kind, and "
            f"--device {config.device} gives only {found}. {remedy}."
        )
    roomiest = sorted(cards, key=lambda card: -card.device.memory)[: config.cards]
    return [card for card in cards if card in roomiest]


def check_split(
    config: EngineConfig, choice: Choice, nodes: Sequence[NumaNode], threads: int
) -> None:
    """Raises the reason why the model cannot be split as asked on a CPU."""
    if (size := config.pipeline_parallel_size) > 1:
        raise TreadleError(
            f"--pipeline-parallel-size {size} splits a model among GPUs, and this one would run on "
            "the CPU. `treadle doctor` shows what a GPU lacks, and --device xpu asks for one. "
            "On a CPU, --tensor-parallel-size splits a model among NUMA nodes."
        )
    if (size := config.tensor_parallel_size) == 1:
        return
    if not choice.device.splits_by_node:
        problem = (
            f"cannot be used, as the {choice.plugin.name} backend does not split a model among "
            "NUMA nodes. Use --backend cpu_native, or --data-parallel-size for an engine on each"
        )
    elif len(nodes) < size:
        problem = (
            f"needs {size} NUMA nodes, and the allowed CPUs are on {max(1, len(nodes))}. "
            "Lower it, or leave it out: one engine uses all of its cores anyway"
        )
    elif threads < size:
        problem = f"needs a thread on each node, and there are {threads}. Raise --threads"
    else:
        return
    raise TreadleError(f"--tensor-parallel-size {size} {problem}.")


def usable_plugins(config: EngineConfig, plugins: Sequence[Plugin]) -> list[Plugin]:
    """Those with a device. Giving an option asks for a backend that takes it."""
    keys = config.backend_options.keys()
    takers = [plugin for plugin in plugins if keys <= plugin.options.keys()]
    asked_for = plugins if config.backend != "auto" else takers if keys else []
    if asked_for and not any(plugin.probe.devices for plugin in asked_for):
        reasons = (plugin.explain(p) for plugin in asked_for for p in plugin.probe.unavailable)
        raise TreadleError(" ".join(reasons) or f"The {asked_for[0].name} backend has no device.")
    for plugin in plugins:
        for problem in plugin.probe.unavailable:
            if problem.broken:
                _log.warning("%s", plugin.explain(problem))
    if keys and not takers:
        known = "; ".join(f"{p.name} takes {', '.join(p.options) or 'none'}" for p in plugins)
        unknown = [key for key in keys if not any(key in plugin.options for plugin in plugins)]
        what = f"{unknown[0]} is unknown" if unknown else "mixes the keys of several backends"
        raise TreadleError(f"--backend-option {what}: {known}.")
    return [plugin for plugin in takers if plugin.probe.devices]


def device_names(device: Device) -> tuple[str, str]:
    """What `--device` may call it: "xpu:0" or "xpu"."""
    return device.name, device.name.partition(":")[0]


def is_card(device: Device) -> bool:
    return "cpu" not in device_names(device)


def _why_not(plugins: Sequence[Plugin], name: str) -> str:
    problems = (p for plugin in plugins if plugin.name == name for p in plugin.probe.unavailable)
    return "".join(f" For {name}: {p.reason}. {p.remedy}".rstrip() for p in problems)


def _will_do_for(format: str) -> tuple[str, ...]:
    return (format,) if format in WEIGHT_FORMATS else (format, WIDENED_FORMAT)


def _what_asks_for(format: str, config: EngineConfig) -> str:
    return "--load-in-low-bit" if format == config.load_in_low_bit else "The model's weight format"


def _reason(config: EngineConfig, offers: list[tuple[Plugin, Device]]) -> str:
    if config.cpu_isa != "auto":
        return "set by --cpu-isa"
    is_best = offers[0][1].score == max(device.score for _, device in offers)
    why = "the highest score of " if is_best else "the best that compiles this model, of "
    return why + ", ".join(f"{p.name}/{d.tier} {d.score}" for p, d in offers)
