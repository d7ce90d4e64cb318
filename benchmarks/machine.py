"""This machine's CPU and its two limits. `python -m benchmarks.machine` prints them."""

import argparse
import json
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from benchmarks.records import Limits
from treadle.resources import choose_threads
from treadle_api.commands.bench.command import positive


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=positive, default=choose_threads()[0], help="default: %(default)s"
    )


def cpu_name() -> str:
    cpu = _cpu_info()
    if "model name" not in cpu:
        return f"{platform.machine()} part {cpu.get('CPU part', 'unknown')}"
    # Virtual machines often give only the brand.
    return f"{cpu['model name']} (family {cpu.get('cpu family')}, model {cpu.get('model')})"


def cpu_flags() -> set[str]:
    cpu = _cpu_info()
    return set(cpu.get("flags", cpu.get("Features", "")).split())


def measure_limits(threads: int) -> Limits:
    native = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
    source = Path(__file__).with_name("limits.c")
    # Compiled each time, since a work directory can outlive the machine that it was made on.
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "limits")
        subprocess.run(["cc", "-O2", native, "-fopenmp", source, "-o", program], check=True)
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        return Limits(**json.loads(subprocess.check_output(program, env=environment)))


def _cpu_info() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_threads_argument(parser)
    threads = parser.parse_args().threads
    limits = measure_limits(threads)
    print(f"{cpu_name()}, {threads} threads")
    print(f"read bandwidth: {limits.bytes_per_second / 1e9:.1f} GB/s")
    print(f"int8 rate: {limits.macs_per_second / 1e9:.0f} GMAC/s ({limits.instructions})")


if __name__ == "__main__":
    main()
