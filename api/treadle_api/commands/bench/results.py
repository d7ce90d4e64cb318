"""Rates and latencies, from the times at which tokens arrived."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from treadle_api.commands.bench.workloads import Workload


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
