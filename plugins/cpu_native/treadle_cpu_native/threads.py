"""Where a runtime's threads run: on which NUMA nodes, and whether each keeps to one core."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.backend import NumaNode, Setup, TreadleError
from treadle_cpu_native import _native

_log = logging.getLogger(__name__)
OPTIONS = {"pin_threads": "auto, or off never to keep a thread to one core (default: auto)"}
# With fewer, threads are quick to wake, and the HTTP server needs their cores between steps.
_MANY_THREADS = 4
_LINGER_SECONDS = 0.005  # longer than the engine takes between steps
_REVIEW_SECONDS = 2
_TOLERATED = 1 / 8  # of the cores: the HTTP server and the system always use a little
_CPU_TIMES = Path("/proc/stat")


class Runtime(_native.Runtime):
    def __init__(self, setup: Setup) -> None:
        nodes = setup.nodes or (NumaNode(cores=()),)
        counts = divide_threads(setup.threads, nodes)
        numbers = [_native.ANY_NODE if node.number is None else node.number for node in nodes]
        super().__init__(setup.device.tier, counts, numbers)
        self.setup = setup
        self._pinning = Pinning(nodes, counts, self.worker_ids(), may_pin(setup.options))
        errors = map(_native.binding_error, numbers if len(nodes) > 1 else ())
        if error := next(filter(None, errors), None):
            _log.warning(
                "Memory cannot be bound to NUMA nodes (%s), so it is left to the system, which "
                "usually puts a node's weights where its threads load them. In a container, add "
                "the capability SYS_NICE.",
                os.strerror(error),
            )

    @contextmanager
    def working(self) -> Iterator[None]:
        """The caller is the first thread meanwhile, and afterwards runs where it could before."""
        if self._pinning.review():
            self.linger(_LINGER_SECONDS if self._pinning.has_cores else 0)
        before = os.sched_getaffinity(0) if self._pinning.caller_cpus else None
        try:
            if before:
                _keep_to(0, self._pinning.caller_cpus)
            yield
        finally:
            if before:
                _keep_to(0, before)


def may_pin(options: Mapping[str, str]) -> bool:
    if (value := options.get("pin_threads", "auto")) not in ("auto", "off"):
        raise TreadleError(f"--backend-option pin_threads is {value!r}. Give auto or off.")
    return value == "auto"


def divide_threads(threads: int, nodes: Sequence[NumaNode]) -> list[int]:
    """At least one for each node, and the others in proportion to their cores."""
    counts = [1] * len(nodes)
    for _ in range(threads - len(nodes)):
        counts[max(range(len(nodes)), key=lambda i: len(nodes[i].cores) / (counts[i] + 1))] += 1
    return counts


class Pinning:
    """A pinned thread cannot leave a core that another program wants, so that is watched for."""

    def __init__(
        self, nodes: Sequence[NumaNode], counts: Sequence[int], workers: Sequence[int], pin: bool
    ) -> None:
        cores = [core for node in nodes for core in node.cores]
        self._workers = workers
        self._cpus = frozenset[int]().union(*cores)
        self._on_nodes = [
            node.cpus for node, count in zip(nodes, counts, strict=True) for _ in range(count)
        ]
        # With cores to spare, any choice of them might be another engine's choice too.
        takes_all = list(counts) == [len(node.cores) for node in nodes]
        self._on_cores = cores if pin and takes_all else None
        self._is_split = len(nodes) > 1
        self._is_watched = _MANY_THREADS <= sum(counts) <= len(cores)
        self._room = len(cores) * (1 + _TOLERATED) - sum(counts)
        self._looked_at, self._others = time.monotonic(), self._used_by_others()
        self.has_cores = False  # nobody else wants them
        self.caller_cpus: Set[int] = frozenset()  # none if it may run anywhere
        if self._is_split:
            self._place()

    def review(self) -> bool:
        """Returns whether `has_cores` has changed."""
        if not self._is_watched or (span := time.monotonic() - self._looked_at) < _REVIEW_SECONDS:
            return False
        before, had_cores = self._others, self.has_cores
        self._looked_at, self._others = time.monotonic(), self._used_by_others()
        # Far below zero, the counts are not this machine's, as in some sandboxes.
        self.has_cores = abs(self._others - before) / span < self._room
        if self.has_cores != had_cores and self._on_cores:
            _log.debug("Threads are %s.", "pinned" if self.has_cores else "no longer pinned")
            self._place()
        return self.has_cores != had_cores

    def _place(self) -> None:
        pinned = self._on_cores if self.has_cores else None
        caller, *others = pinned or self._on_nodes
        self.caller_cpus = caller if pinned or self._is_split else frozenset()
        for worker, cpus in zip(self._workers, others, strict=True):
            _keep_to(worker, cpus)

    def _used_by_others(self) -> float:
        """Seconds for which these CPUs have run other processes, or NaN if that is not known."""
        ticks = []
        with suppress(OSError, ValueError):
            for name, *counts in map(str.split, _CPU_TIMES.read_text().splitlines()):
                if name[:3] == "cpu" and name[3:] and int(name[3:]) in self._cpus:
                    user, nice, system, _, _, irq, soft_irq, stolen = map(int, counts[:8])
                    ticks.append(user + nice + system + irq + soft_irq + stolen)
        if len(ticks) < len(self._cpus):
            return math.nan
        return sum(ticks) / os.sysconf("SC_CLK_TCK") - time.process_time()


def _keep_to(thread: int, cpus: Set[int]) -> None:
    # It is refused if those CPUs have since been taken from the process, and only speed is lost.
    with suppress(OSError):
        os.sched_setaffinity(thread, cpus)
