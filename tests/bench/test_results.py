import pytest

from treadle_api.commands.bench.results import Latency, Timing, summarize, summarize_stall
from treadle_api.commands.bench.workloads import Workload


def test_rates_and_latencies():
    timings = [Timing(10, [11, 12, 13]), Timing(10, [12, 13, 15])]
    result = summarize(Workload("two", 2, 50, 3), timings)
    assert (result.input_tokens, result.output_tokens, result.seconds) == (100, 6, 5)
    assert (result.throughput, result.prefill_rate, result.decode_rate) == (1.2, 50, 1)
    assert result.time_to_first_token_ms == Latency(median=1500, p99=2000)
    assert result.inter_token_ms == Latency(median=1000, p99=2000)


def test_one_token_has_no_decode_figures():
    result = summarize(Workload("prefill", 1, 512, 1), [Timing(0, [2])])
    assert (result.prefill_rate, result.decode_rate, result.inter_token_ms) == (256, None, None)


def test_p99_leaves_out_the_worst_hundredth():
    timings = [Timing(0, [seconds]) for seconds in range(1, 201)]
    assert summarize(Workload("many", 200, 1, 1), timings).time_to_first_token_ms.p99 == 198_000


def test_stall_counts_only_gaps_that_overlap_the_long_prompt():
    stream = Timing(0, [1, 9, 11, 12, 15, 40])
    result = summarize_stall(Workload("stall", 1, 8, 99, 400), [stream], Timing(10, [14]))
    assert result.inter_token_ms == Latency(median=2000, p99=3000)
    assert (result.prefill_rate, result.throughput) == pytest.approx((100, 0.5))
