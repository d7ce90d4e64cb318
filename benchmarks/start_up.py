"""The time from starting a server until it is healthy, from a saved folder and from the cache."""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks.cache import add_work_dir_argument, cached
from benchmarks.checkpoints import checkpoint
from benchmarks.machine import cpu_name
from benchmarks.models import MAIN_MODEL, MODELS
from treadle.config import EngineConfig
from treadle.quantization.convert import save_quantized
from treadle_api.commands.bench.command import positive
from treadle_api.commands.bench.server import running_server, treadle_command


def _seconds_until_healthy(folder: Path, flags: list[str]) -> float:
    start = time.perf_counter()
    with running_server(treadle_command(str(folder), flags)):
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=MAIN_MODEL)
    parser.add_argument("--rounds", type=positive, default=5)
    add_work_dir_argument(parser)
    args = parser.parse_args()
    source = checkpoint(args.model, args.work_dir)
    config = EngineConfig(model=str(source), load_in_low_bit="sym_int4")
    folder = cached(Path(f"{source}-saved"), partial(save_quantized, config))
    starts = {
        "saved in sym_int4": (folder, []),
        "cached in rot_int4": (source, ["--load-in-low-bit", "rot_int4"]),
    }
    _seconds_until_healthy(*starts["cached in rot_int4"])  # which fills the cache
    rounds = [
        [_seconds_until_healthy(*each) for each in starts.values()] for _ in range(args.rounds)
    ]
    for name, times in zip(starts, zip(*rounds, strict=True), strict=True):
        median, slowest = statistics.median(times), max(times)
        print(f"{cpu_name()}, {name}: median {median:.1f} s, slowest {slowest:.1f} s")


if __name__ == "__main__":
    main()
