"""The cores and memory that this process may really use."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def choose_threads(root: Path = _ROOT, cpus: set[int] | None = None) -> tuple[int, str]:
    """One thread for each physical core, within the CPU quota; and the reason, for the log."""
    if cpus is None and not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1, "one for each physical core"
    cpus = cpus or os.sched_getaffinity(0)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    quota = min(_cpu_quotas(root), default=math.inf)
    if quota < cores:
        # Rounded down: a thread that is throttled mid-step stalls all the others.
        return max(1, int(quota)), f"the cgroup allows {quota:g} CPUs"
    return cores, f"one for each physical core among {len(cpus)} allowed CPUs"


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that this process can still allocate without swapping or passing any limit."""
    return max(0, min([machine_memory(root), *_process_headrooms(root)]))


def machine_memory(root: Path = _ROOT) -> int:
    """The same for several processes together. A ulimit is for each, so it does not count."""
    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms(root)]))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        # The kernel drops cached files before it enforces a limit, so they do not count.
        used = sum(int(stats.get(key, 0)) for key in ("anon", "shmem", "total_rss", "total_shmem"))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / name)).isdigit():
                yield int(limit) - used


def _process_headrooms(root: Path) -> Iterator[int]:
    """What `ulimit -d` and `ulimit -v` leave. They count what is mapped, touched or not."""
    limits, status = _read(root / "proc/self/limits"), _read(root / "proc/self/status")
    for name, usage in (("data size", "VmData"), ("address space", "VmSize")):
        if limit := re.search(rf"Max {name} +(\d+)", limits):
            used = re.search(rf"{usage}:\s+(\d+) kB", status)
            yield int(limit[1]) - (int(used[1]) * 1024 if used else 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in version 2 and version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
