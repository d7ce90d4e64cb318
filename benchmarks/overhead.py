"""The share of a decode step that is spent outside the model's kernels."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import msgspec
from torch import Tensor

from benchmarks.cache import add_work_dir_argument
from benchmarks.checkpoints import checkpoint
from benchmarks.models import MAIN_MODEL
from treadle.backend import Batch
from treadle.config import EngineConfig
from treadle.engine import wire
from treadle.engine.engine import Engine
from treadle.engine.model import load_model
from treadle.messages import Job
from treadle_api.commands.bench.client import Client
from treadle_api.commands.bench.load import measure
from treadle_api.commands.bench.server import running_server, treadle_command
from treadle_api.commands.bench.workloads import SAMPLING, WARM_UP, Workload, random_prompt

_WORKLOADS = (Workload("one", 1, 2, 200), Workload("many", 64, 2, 24))


def _engine_seconds(folder: Path) -> list[tuple[float, float]]:
    """For each workload, a step's time in the kernels and in the rest of the engine."""
    config = EngineConfig(model="", load_in_low_bit="sym_int4", speculative_method="off")
    model = load_model(config, folder)
    in_kernels: list[float] = []

    def timed_step(batch: Batch) -> Tensor:
        start = time.perf_counter()
        logits = model.step(batch)
        in_kernels.append(time.perf_counter() - start)
        return logits

    engine, results = Engine(replace(model, step=timed_step), config), []
    for workload in _WORKLOADS:
        for client in range(workload.clients):
            prompt = random_prompt(workload.input_tokens)
            job = {"id": client, "prompt": prompt, "max_tokens": workload.output_tokens}
            engine.add(msgspec.convert(job | SAMPLING, Job))
        in_kernels.clear()
        start = time.perf_counter()
        while engine.is_busy:
            wire.encode(wire.Report(engine.step(), engine.stats))
        outside = time.perf_counter() - start - sum(in_kernels)
        results.append((sum(in_kernels) / len(in_kernels), outside / len(in_kernels)))
    return results


def _server_seconds(folder: Path) -> list[float]:
    """For each workload, the HTTP process's CPU time for a step, taking requests in included."""
    flags = ["--load-in-low-bit", "sym_int4", "--speculative-method", "off"]
    results = []
    with running_server(treadle_command(str(folder), flags)) as server:
        client, process = Client(server.url), server.processes()[0]
        measure(client, WARM_UP)
        for workload in _WORKLOADS:
            before = sum(process.cpu_times()[:2])
            measure(client, workload)
            results.append((sum(process.cpu_times()[:2]) - before) / workload.output_tokens)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_dir_argument(parser)
    folder = checkpoint(MAIN_MODEL, parser.parse_args().work_dir)
    rows = zip(_WORKLOADS, _server_seconds(folder), _engine_seconds(folder), strict=True)
    print("| Clients | Kernels | Scheduling, sampling, messages | HTTP process | Share outside |")
    print("| --- | --- | --- | --- | --- |")
    for workload, server, (kernels, engine) in rows:
        times = " | ".join(f"{seconds * 1e3:.1f} ms" for seconds in (kernels, engine, server))
        share = (engine + server) / (kernels + engine + server)
        print(f"| {workload.clients} | {times} | {share:.1%} |")


if __name__ == "__main__":
    main()
