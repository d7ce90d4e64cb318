"""vLLM's flags that set nothing here. Each is noted in the log, or else refused."""

from argparse import SUPPRESS
from collections.abc import Iterator, Mapping
from typing import Any

from treadle import TreadleError
from treadle_api.flags.flag import Flag

# A name that ends in = takes a value. The others are switches, which also have a --no- form.
_NO_EFFECT = {
    "there is no graph capture or torch.compile": (
        "enforce-eager max-seq-len-to-capture= compilation-config= cuda-graph-sizes="
    ),
    "no code from a checkpoint ever runs": "trust-remote-code code-revision=",
    "each backend has its own block size": "block-size=",
    "it is always so": (
        "enable-auto-tool-choice enable-chunked-prefill enable-reasoning "
        "enable-request-id-headers enable-prompt-tokens-details disable-fastapi-docs"
    ),
    "a pre-empted request is recomputed, and nothing is swapped or offloaded": (
        "swap-space= cpu-offload-gb= preemption-mode="
    ),
    "steps are scheduled one by one and sized by measured time": (
        "num-scheduler-steps= scheduler-delay-factor= max-num-partial-prefills= "
        "long-prefill-token-threshold= async-scheduling disable-async-output-proc "
        "use-v2-block-manager"
    ),
    "each engine process runs the whole model": (
        "worker-use-ray disable-custom-all-reduce "
        "disable-frontend-multiprocessing max-parallel-loading-workers= api-server-count="
    ),
    "structured output always uses llguidance": "guided-decoding-backend=",
    "speculation is set by --speculative-method, and never changes the output": (
        "speculative-config= speculative-model= num-speculative-tokens= ngram-prompt-lookup-max="
    ),
    "prefixes are matched by their tokens, not by hashes": "prefix-caching-hash-algo=",
    "the cache is sized by --kv-cache-memory": "num-gpu-blocks-override=",
    "only text is served": "limit-mm-per-prompt= language-model-only",
    "the log is set by --log-level, --log-prompts and --disable-log-requests": (
        "uvicorn-log-level= max-log-len= enable-log-requests"
    ),
    "cross-origin access is set by --allowed-origins alone": "allow-credentials",
}
_REFUSED = {
    "Merge the adapter into the model, and serve that": (
        "enable-lora lora-modules= max-loras= max-lora-rank= enable-prompt-adapter"
    ),
    "Change the model's config.json with --hf-overrides": (
        "rope-scaling= rope-theta= hf-config-path= disable-sliding-window"
    ),
    "Download that tokenizer, and give its folder to --tokenizer": "tokenizer-revision=",
    "Use a reverse proxy for that": (
        "middleware= uds= ssl-ca-certs= allowed-methods= allowed-headers="
    ),
    "Leave it out": (
        "skip-tokenizer-init logits-processors= logits-processor-pattern= tool-parser-plugin= "
        "return-tokens-as-token-ids kv-transfer-config= otlp-traces-endpoint="
    ),
}
_ONE_ENGINE = (
    "An engine holds the whole model. Use --data-parallel-size for one on each socket or card, "
    "with --distributed-executor-backend ray for several machines"
)
# Accepted with the values that ask for what Treadle does anyway.
_ONLY = {
    "tensor-parallel-size": (("1",), _ONE_ENGINE),
    "pipeline-parallel-size": (("1",), _ONE_ENGINE),
    "task": (("auto", "generate"), "Treadle only generates text"),
    "runner": (("auto", "generate"), "Treadle only generates text"),
    "tokenizer-mode": (("auto", "hf"), "Give a folder with a tokenizer.json to --tokenizer"),
    "config-format": (("auto", "hf"), "Use the model's config.json"),
    "model-impl": (("auto", "vllm"), "Treadle runs only its own models"),
    "response-role": (("assistant",), "Leave it out"),
    "scheduling-policy": (("fcfs",), "Leave it out"),
    "logprobs-mode": (("raw_logprobs",), "Leave it out"),
    "chat-template-content-format": (("auto", "string"), "Leave it out"),
    "ssl-cert-reqs": (("0",), "Check clients' certificates in a reverse proxy"),
}
_SHORT = {
    "tensor-parallel-size": "-tp",
    "pipeline-parallel-size": "-pp",
}


def vllm_flags() -> Iterator[Flag]:
    words = [word for word, _ in (*_entries(_NO_EFFECT), *_entries(_REFUSED))]
    for word in (*words, *(f"{name}=" for name in _ONLY)):
        name = word.removesuffix("=")
        names = [f"--{name}", *_SHORT.get(name, "").split()]
        if name == word:
            yield Flag(*names, dest=name, action="store_true", help=SUPPRESS)
            yield Flag(f"--no-{name}", dest=name, action="store_false", help=SUPPRESS)
        else:
            many = (
                "+" if name in ("lora-modules", "logits-processors", "cuda-graph-sizes") else None
            )
            yield Flag(*names, dest=name, nargs=many, help=SUPPRESS)


def judge_vllm_flags(given: Mapping[str, Any]) -> list[str]:
    """A line for the log about each that was given. Raises for one that cannot be honoured."""
    for word, remedy in _entries(_REFUSED):
        if given.get(name := word.removesuffix("="), False) is not False:
            raise TreadleError(f"--{name} is not supported. {remedy}.")
    notes = []
    for name, (accepted, remedy) in _ONLY.items():
        if name not in given:
            continue
        if given[name] not in accepted:
            allowed = " or ".join(accepted)
            raise TreadleError(f"--{name} can only be {allowed}, not {given[name]!r}. {remedy}.")
        notes.append(f"--{name} {given[name]} has no effect: it is always so")
    for word, reason in _entries(_NO_EFFECT):
        if (name := word.removesuffix("=")) in given:
            negation = "no-" if given[name] is False else ""
            why = "it cannot be turned off" if negation and reason == "it is always so" else reason
            notes.append(f"--{negation}{name} has no effect: {why}")
    return notes


def _entries(table: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    return ((word, text) for text, words in table.items() for word in words.split())
