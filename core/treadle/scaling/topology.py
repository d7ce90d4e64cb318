"""The machine's NUMA nodes and physical cores, as far as this process may use them."""

import re
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Core = frozenset[int]  # the CPUs that are threads of one core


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
