"""Shares a machine's cores, memory and GPUs out among engines."""

import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from treadle.config import EngineConfig
from treadle.errors import TreadleError
from treadle.resources import available_memory, choose_threads
from treadle.scaling.cards import find_cards
from treadle.scaling.topology import Node, read_nodes

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Placement:
    cpus: frozenset[int]
    threads: int
    memory: int  # the most bytes of the host's memory; a GPU has its own
    device: str | None = None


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
    cores, memory = sum(len(node.cores) for node in nodes), available_memory(root) // count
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
