"""Reads a machine's NUMA nodes and cores, and shares them and its GPUs out among engines."""

import os
import re
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from treadle.config import EngineConfig
from treadle.engine.wire import Placement
from treadle.errors import TreadleError
from treadle.resources import choose_threads, machine_memory
from treadle.workers.cards import find_cards

Core = frozenset[int]  # the CPUs that are threads of one core
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Node:
    cores: tuple[Core, ...]
    memory: int | None  # bytes that can be allocated on it, if that is known


def read_nodes(root: Path, allowed: Set[int]) -> list[Node]:
    """Those with an allowed CPU. A machine that does not describe its nodes is one."""
    system = root / "sys/devices/system"
    folders = sorted((system / "node").glob("node[0-9]*"), key=lambda path: int(path.name[4:]))
    listed = ((parse_cpus(_read(folder / "cpulist")) & allowed, folder) for folder in folders)
    nodes = [Node(_cores(system, cpus), _free_memory(folder)) for cpus, folder in listed if cpus]
    return nodes or [Node(_cores(system, allowed), None)]


def parse_cpus(text: str) -> set[int]:
    """A list like 0-3,8,10-11."""
    runs = ([int(end) for end in run.split("-")] for run in text.split(",") if run)
    return {cpu for run in runs for cpu in range(min(run), max(run) + 1)}


def _cores(system: Path, cpus: Set[int]) -> tuple[Core, ...]:
    def core_of(cpu: int) -> Core:
        siblings = parse_cpus(_read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        return frozenset(siblings & cpus | {cpu})

    return tuple(sorted(set(map(core_of, cpus)), key=min))


def _free_memory(node: Path) -> int | None:
    sizes = dict(re.findall(r"(\S+): +(\d+) kB", _read(node / "meminfo")))
    # Cached files make way for an allocation.
    usable = ("MemFree", "Active(file)", "Inactive(file)")
    return 1024 * sum(int(sizes.get(name, 0)) for name in usable) or None


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def place(config: EngineConfig, size: int | str) -> list[Placement]:
    """`size` is a count, or "auto" for one engine on each GPU or NUMA node."""
    cards = find_cards(config) if size != 1 else []
    return divide(Path("/"), os.sched_getaffinity(0), size, cards, config.threads)


def divide(
    root: Path, allowed: Set[int], size: int | str, cards: Sequence[str], threads: int | None
) -> list[Placement]:
    nodes = read_nodes(root, allowed)
    usable, why = choose_threads(root, set(allowed))
    count = size if isinstance(size, int) else min(len(cards or nodes), usable)
    if cards and count > len(cards):
        raise TreadleError(
            f"{count} engines need a GPU each, and there is only {', '.join(cards)}. "
            "Lower --data-parallel-size."
        )
    if count > usable:
        raise TreadleError(
            f"{count} engines need a core each, and only {usable} can be used ({why}). "
            "Lower --data-parallel-size."
        )
    cores, memory = sum(len(node.cores) for node in nodes), machine_memory(root) // count
    return [
        Placement(
            cpus=frozenset().union(*share.cores),
            # A CPU quota is for all the engines together.
            threads=threads or max(1, len(share.cores) * usable // cores),
            memory=min(memory, share.memory or memory) if count > 1 else memory,
            device=cards[index] if cards else None,
        )
        for index, share in enumerate(_shares(nodes, count))
    ]


def _shares(nodes: Sequence[Node], count: int) -> Iterator[Node]:
    """An engine has whole nodes or a part of one, so that none needlessly spans two."""
    if count <= len(nodes):
        for group in _runs(nodes, count):
            cores = tuple(core for node in group for core in node.cores)
            yield Node(cores, sum(node.memory or 0 for node in group) or None)
        return
    engines = [1] * len(nodes)
    for _ in range(count - len(nodes)):
        roomiest = max(range(len(nodes)), key=lambda i: len(nodes[i].cores) / (engines[i] + 1))
        engines[roomiest] += 1
    for node, parts in zip(nodes, engines, strict=True):
        for run in _runs(node.cores, parts):
            yield Node(tuple(run), node.memory and node.memory // parts)


def _runs(items: Sequence[_Item], count: int) -> list[Sequence[_Item]]:
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
