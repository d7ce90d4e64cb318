"""Rates and latencies, from the times at which tokens arrived, and their table."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich import box
from rich.console import Console
from rich.table import Table

from treadle_api.commands.bench.workloads import Workload

_HEADINGS = (
    "Output\ntok/s",
    "Prefill\ntok/s",
    "Decode\ntok/s",
    "TTFT ms\nmedian",
    "TTFT ms\np99",
    "ITL ms\nmedian",
    "ITL ms\np99",
)


@dataclass(frozen=True)
class Timing:
    """One request, in seconds on one clock. A chunk may hold several tokens."""

    sent: float
    chunks: list[float]


@dataclass(frozen=True)
class Latency:
    median: float
    p99: float


@dataclass(frozen=True)
class Result:
    """Rates are in tokens per second, summed over the clients."""

    workload: str
    clients: int
    input_tokens: int
    output_tokens: int
    seconds: float
    throughput: float
    prefill_rate: float
    decode_rate: float | None
    time_to_first_token_ms: Latency | None
    inter_token_ms: Latency | None


def summarize(workload: Workload, timings: Sequence[Timing]) -> Result:
    start = min(timing.sent for timing in timings)
    end = max(timing.chunks[-1] for timing in timings)
    firsts = [timing.chunks[0] for timing in timings]
    gaps = [after - before for timing in timings for before, after in pairwise(timing.chunks)]
    input_tokens = workload.clients * workload.input_tokens
    output_tokens = workload.clients * workload.output_tokens
    return Result(
        workload=workload.name,
        clients=workload.clients,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        seconds=end - start,
        throughput=output_tokens / (end - start),
        prefill_rate=input_tokens / (max(firsts) - start),
        # Each first token comes from the prefill.
        decode_rate=(output_tokens - workload.clients) / (end - min(firsts)) if gaps else None,
        time_to_first_token_ms=_latency([timing.chunks[0] - timing.sent for timing in timings]),
        inter_token_ms=_latency(gaps),
    )


def summarize_stall(workload: Workload, streams: Sequence[Timing], interrupter: Timing) -> Result:
    """How the running streams fared while the interrupting prompt was read.

    A gap counts if it overlaps that time, so a stream that stops altogether shows one long gap.
    """
    start, end = interrupter.sent, interrupter.chunks[0]
    gaps = [
        after - before
        for stream in streams
        for before, after in pairwise(stream.chunks)
        if after > start and before < end
    ]
    output_tokens = sum(start < time <= end for stream in streams for time in stream.chunks)
    return Result(
        workload=workload.name,
        clients=workload.clients,
        input_tokens=workload.interrupting_tokens,
        output_tokens=output_tokens,
        seconds=end - start,
        throughput=output_tokens / (end - start),
        prefill_rate=workload.interrupting_tokens / (end - start),
        decode_rate=None,
        time_to_first_token_ms=_latency([end - start]),
        inter_token_ms=_latency(gaps),
    )


def _latency(seconds: list[float]) -> Latency | None:
    if not seconds:
        return None
    # The nearest rank, so that the p99 is a delay that really occurred.
    p99 = sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]
    return Latency(median=1000 * statistics.median(seconds), p99=1000 * p99)


def print_table(model: str, results: Sequence[Result]) -> None:
    caption = "TTFT: time to first token. ITL: inter-token latency."
    table = Table("Workload", title=model, caption=caption, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", overflow="fold")
    for result in results:
        values = (
            result.throughput,
            result.prefill_rate,
            result.decode_rate,
            *_columns(result.time_to_first_token_ms),
            *_columns(result.inter_token_ms),
        )
        table.add_row(result.workload, *("-" if v is None else f"{v:.1f}" for v in values))
    Console(markup=False).print(table)


def _columns(latency: Latency | None) -> tuple[float | None, float | None]:
    return (latency.median, latency.p99) if latency else (None, None)
