"""Measure each weight format's size, quality and speed, and write docs/quantization.md's tables."""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.cache import add_work_dir_argument, cached
from benchmarks.checkpoints import checkpoint
from benchmarks.format_tables import CALIBRATED, COMPARISONS, ROWS, write_tables
from benchmarks.machine import add_threads_argument, cpu_name
from benchmarks.quality import Judge, calibration_text
from benchmarks.records import RESULTS_DIR
from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.models.families import read_layout
from treadle.models.loading import open_checkpoint
from treadle.models.planning import bytes_by_format
from treadle.quantization.convert import save_quantized
from treadle_api.commands.bench.client import Client
from treadle_api.commands.bench.load import measure
from treadle_api.commands.bench.server import running_server, treadle_command
from treadle_api.commands.bench.workloads import WARM_UP, WORKLOADS

_MODEL = "smollm2-360m"
_CALIBRATION_TOKENS = 8192
_ROUNDS = 3
_RESULTS = RESULTS_DIR / "formats.json"
_PAGE = Path(__file__).parents[1] / "docs" / "quantization.md"

_Figures = Iterator[tuple[str, dict[str, Any]]]


def _quality(base: EngineConfig, rows: list[str]) -> _Figures:
    judge = Judge(Path(base.model))
    for row in rows:
        if row not in COMPARISONS:
            config = _config(base, row)
            yield row, {"bytes": _weight_bytes(config), **asdict(judge.treadle(config))}
        elif row.startswith("Q"):
            yield row, asdict(judge.gguf_rounding(row))
        else:
            config = replace(base, load_in_low_bit="fp32", kv_cache_dtype=row.removeprefix("kv_"))
            yield row, asdict(judge.treadle(config))


def _speed(base: EngineConfig, rows: list[str]) -> _Figures:
    # Calibration changes only the codes, so those rows have the plain format's speed.
    for row in (row for row in rows if row not in (*COMPARISONS, *CALIBRATED)):
        config = _config(base, row)
        flags = ["--load-in-low-bit", config.load_in_low_bit, "--threads", str(config.threads)]
        command = treadle_command(config.model, [*flags, "--speculative-method", "off"])
        figures: dict[str, Any] = {"machine": f"{config.threads} threads of {cpu_name()}"}
        with running_server(command) as server:
            client = Client(server.url)
            measure(client, WARM_UP)
            for name in ("decode", "prefill"):
                results = (measure(client, WORKLOADS[name]) for _ in range(_ROUNDS))
                figures[name] = statistics.median(getattr(r, f"{name}_rate") for r in results)
        yield row, figures


def _config(base: EngineConfig, row: str) -> EngineConfig:
    if row not in CALIBRATED:
        return replace(base, load_in_low_bit=row)
    config = replace(base, load_in_low_bit=CALIBRATED[row])

    def make(output: Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            text = Path(directory, "text")
            text.write_text(calibration_text(), encoding="utf-8")
            save_quantized(config, output, text, _CALIBRATION_TOKENS)

    return replace(config, model=str(cached(Path(f"{base.model}-{row}"), make)))


def _weight_bytes(config: EngineConfig) -> int:
    weights = open_checkpoint(Path(config.model))
    layout = read_layout(Path(config.model), weights.names)
    return sum(bytes_by_format(weights, layout.weights, config.load_in_low_bit).values())


def _saved_results() -> dict[str, Any]:
    return dict(json.loads(_RESULTS.read_text())) if _RESULTS.exists() else {}


def main() -> None:
    measures, rows = {"quality": _quality, "speed": _speed}, [*ROWS, *COMPARISONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--measure", nargs="*", choices=measures, default=list(measures), help="default: both"
    )
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, help="default: all")
    add_threads_argument(parser)
    add_work_dir_argument(parser)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    try:
        base = EngineConfig(model=str(checkpoint(_MODEL, args.work_dir)), threads=args.threads)
        for name in args.measure:
            for row, figures in measures[name](base, args.rows):
                print(row, figures, flush=True)
                results = _saved_results()
                results.setdefault(name, {})[row] = figures
                _RESULTS.write_text(json.dumps(results, indent=2) + "\n")
        write_tables(_saved_results(), _PAGE)
    except TreadleError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
