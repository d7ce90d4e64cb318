"""Treadle, with one server and one set of flags for all workloads."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import treadle
from benchmarks.engines import Runner
from benchmarks.machine import measure_limits
from benchmarks.memory import peak_memory
from benchmarks.records import TREADLE, Measurement
from treadle_api.commands.bench.client import Client
from treadle_api.commands.bench.load import measure
from treadle_api.commands.bench.server import Server, running_server, treadle_command
from treadle_api.commands.bench.workloads import WARM_UP, Workload

_IDLE_SECONDS = 5


@contextmanager
def treadle_runner(
    checkpoint: Path,
    weight_format: str,
    threads: int,
    extra_flags: Sequence[str],
    engine: str = TREADLE,
) -> Iterator[Runner]:
    flags = _flags(threads, extra_flags)
    if checkpoint.is_dir():  # a GGUF file is served as it is
        flags = ["--load-in-low-bit", weight_format, *flags]
    with running_server(treadle_command(str(checkpoint), flags)) as server:
        client = Client(server.url)
        measure(client, WARM_UP)
        idle = idle_cores(server, _IDLE_SECONDS)

        def run(workload: Workload) -> Iterator[Measurement]:
            result = measure(client, workload)
            yield Measurement(
                engine=engine,
                version=treadle.__version__,
                flags=shlex.join(flags),
                result=result,
                peak_memory_bytes=peak_memory(server),
                idle_cores=idle,
                # Neighbours on a host change its bandwidth from minute to minute.
                limits=measure_limits(threads) if workload.name == "decode" else None,
            )

        yield run


def warmed_up_memory(model: Path, threads: int, extra_flags: Sequence[str]) -> int:
    with running_server(treadle_command(str(model), _flags(threads, extra_flags))) as server:
        measure(Client(server.url), WARM_UP)
        return peak_memory(server)


def _flags(threads: int, extra_flags: Sequence[str]) -> list[str]:
    return ["--threads", str(threads), "--speculative-method", "off", *extra_flags]


def idle_cores(server: Server, seconds: float) -> float:
    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in server.processes())

    time.sleep(seconds / 10)  # Threads spin briefly after their last step.
    before = cpu_seconds()
    time.sleep(seconds)
    return (cpu_seconds() - before) / seconds
