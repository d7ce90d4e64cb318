"""Prometheus metrics, with vLLM's names, labels and buckets so that its dashboards work."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from treadle.engine.process import EngineProcess
from treadle_api.load import current_load

_FIRST_TOKEN_BUCKETS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_BUCKETS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_REQUEST_BUCKETS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
# The field of the engine's statistics that each reports, and its help text.
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens read."),
    "vllm:generation_tokens": ("generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries": ("prefix_queries", "Tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("prefix_hits", "Tokens found in the prefix cache."),
    "vllm:num_preemptions": ("preemptions", "Times that a sequence gave up its blocks."),
    "vllm:spec_decode_num_drafts": ("drafts", "Drafts tried."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in drafts."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens that were kept."),
    "treadle:engine_restarts": ("restarts", "Times that the engine process was restarted."),
}


class Metrics:
    def __init__(self, model_name: str, max_model_len: int, engine: EngineProcess) -> None:
        labels = {"model_name": model_name, "engine": "0"}
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine, labels))
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            family = Histogram(f"vllm:{name}", text, labels, buckets=buckets, registry=registry)
            return family.labels(**labels)

        def phase(name: str, text: str) -> Histogram:
            return histogram(f"request_{name}_time_seconds", text, _REQUEST_BUCKETS)

        def length(name: str, text: str) -> Histogram:
            steps = (m * 10**power for power in range(10) for m in (1, 2, 5))
            return histogram(f"request_{name}", text, [s for s in steps if s <= max_model_len])

        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to first token.", _FIRST_TOKEN_BUCKETS
        )
        self.token_gaps = [
            histogram(name, "From one step's tokens to the next's.", _TOKEN_BUCKETS)
            for name in ("inter_token_latency_seconds", "time_per_output_token_seconds")
        ]
        self.time_per_token = histogram(
            "request_time_per_output_token_seconds", "A reply's mean for a token.", _TOKEN_BUCKETS
        )
        self.latency = histogram(
            "e2e_request_latency_seconds", "From arrival to last token.", _REQUEST_BUCKETS
        )
        self.queue_time = phase("queue", "From submission to first step.")
        self.prefill_time = phase("prefill", "From first step to first token.")
        self.decode_time = phase("decode", "From first token to last.")
        self.inference_time = phase("inference", "From first step to last token.")
        self.prompt_length = length("prompt_tokens", "Tokens in a prompt.")
        self.reply_length = length("generation_tokens", "Tokens in a reply.")
        self.longest_reply = length("max_num_generation_tokens", "Tokens in the longest choice.")
        self.max_tokens = length("params_max_tokens", "The most tokens that a reply was allowed.")
        self.choices = histogram("request_params_n", "Choices in a request.", (1, 2, 5, 10, 20))
        ended = Counter(
            "vllm:request_success",
            "Replies ended.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self.ended = {
            reason: ended.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }


class _EngineCollector(Collector):
    """Reads the engine's statistics when scraped, so that they cost nothing for each token."""

    def __init__(self, engine: EngineProcess, labels: dict[str, str]) -> None:
        self._engine = engine
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        load = current_load(self._engine)
        yield self._gauge("num_requests_running", "Sequences that run.", load.running)
        yield self._gauge("num_requests_waiting", "Sequences that wait.", load.waiting)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield self._gauge(name, "The share of the KV cache in use, 0 to 1.", load.cache_used)
        if cache := self._engine.description:
            yield self._gauge(
                "cache_config_info",
                "The KV cache's settings.",
                1,
                block_size=str(cache.block_size),
                cache_dtype=cache.cache_dtype,
                enable_prefix_caching=str(cache.prefix_caching),
                num_gpu_blocks=str(cache.blocks),
            )
        for name, (field, text) in _COUNTERS.items():
            counter = CounterMetricFamily(name, text, labels=list(self._labels))
            counter.add_metric(list(self._labels.values()), getattr(self._engine.stats, field))
            yield counter

    def _gauge(self, name: str, text: str, value: float, **extra: str) -> Metric:
        labels = self._labels | extra
        gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
        gauge.add_metric(list(labels.values()), value)
        return gauge
