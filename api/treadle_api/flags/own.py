"""The flags that set something. Each has the name of its field, or says which that is."""

from argparse import BooleanOptionalAction
from typing import Any

from treadle.config import CHOICES, PREFIX_CACHE_SIZE, EngineConfig
from treadle.runtime.discovery import installed_backends
from treadle.text.markup.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from treadle_api.flags import images, values
from treadle_api.flags.flag import JSON_OBJECT, Flag, Merge
from treadle_api.settings import CHOICES as SERVER_CHOICES
from treadle_api.settings import ServerSettings

_COUNT: dict[str, Any] = {"type": values.count, "metavar": "N"}
_INTERVAL: dict[str, Any] = {"type": values.interval, "metavar": "SECONDS"}
_FILE: dict[str, Any] = {"metavar": "FILE"}


def own_flags() -> dict[str, list[Flag]]:
    """By the title of their group in the help."""
    return {
        "model": _model(),
        "LoRA adapters": _lora(),
        "hardware": _hardware(),
        "memory and batching": _batching(),
        "images": _images(),
        "several engines": _scaling(),
        "replies": _replies(),
        "network and access": _network(),
        "limits and time-outs": _limits(),
        "logs": _logs(),
    }


def _flag(names: str, text: str, **options: Any) -> Flag:
    """Its help gains the field's choices and default."""
    flag = Flag(*names.split(), **options)
    if choices := (CHOICES | SERVER_CHOICES).get(flag.dest, options.get("choices")):
        text += f": {', '.join(choices)}"
    default = getattr(EngineConfig, flag.dest, getattr(ServerSettings, flag.dest, None))
    if default not in (None, (), "") and "action" not in options:
        text += f" (default: {default})"
    flag.options["help"] = text
    return flag


def _model() -> list[Flag]:
    token = "for a gated or private model; or set HF_TOKEN"
    return [
        _flag("--model", "the same as MODEL", dest="model_flag", metavar="MODEL"),
        _flag("--config", "a YAML file of these flags; the command line overrides it", **_FILE),
        _flag("--load-in-low-bit", "the weights' format in memory", metavar="FORMAT"),
        _flag("--model-impl", "auto prefers Treadle's own families", metavar="NAME"),
        _flag("--trust-remote-code", "run a model's own Python code", action=BooleanOptionalAction),
        _flag("--code-revision", "of remote code that is in another repository", metavar="NAME"),
        _flag("--task", "what the model is for, if its files do not say", metavar="TASK"),
        _flag("--load-format", "which files to read", metavar="KIND"),
        _flag("--quantization -q", "what the checkpoint must be, such as gptq", metavar="METHOD"),
        _flag("--revision", "a branch, tag or commit on the hub", metavar="NAME"),
        _flag("--download-dir", "where to keep downloads", metavar="FOLDER"),
        _flag("--hf-token", token, nargs="?", type=values.token, metavar="TOKEN"),
        _flag("--hf-overrides", "settings that replace those in config.json", **JSON_OBJECT),
        _flag("--tokenizer", "another hub name or folder for the tokenizer", metavar="NAME"),
    ]


def _lora() -> list[Flag]:
    modules = "serve each PEFT folder or hub name as the model NAME"
    return [
        _flag("--enable-lora", "take adapters", action=BooleanOptionalAction),
        _flag("--lora-modules", modules, nargs="+", metavar="NAME=PATH"),
        _flag("--max-loras", "the most adapters in a batch; requests for others wait", **_COUNT),
        _flag("--max-cpu-loras", "how many stay in memory between requests", **_COUNT),
        _flag("--max-lora-rank", "an adapter with a higher rank is refused", **_COUNT),
    ]


def _hardware() -> list[Flag]:
    nodes = "on a CPU, split the model among this many NUMA nodes; on GPUs, as the next flag"
    cards = "split the model's layers among this many GPUs"
    backends = ", ".join(installed_backends())
    option = "one of a backend's own settings, which `treadle doctor` lists; repeatable"
    return [
        _flag("--backend", f"what runs the model: {backends}", metavar="NAME"),
        _flag("--backend-option", option, action="append", metavar="KEY=VALUE"),
        _flag("--device", "such as cpu, xpu, xpu:1 or xpu:0,xpu:2", metavar="NAME"),
        _flag("--cpu-isa", "force a tier of kernels, such as avx2", metavar="TIER"),
        _flag("--threads", "by default, one for each physical core that is allowed", **_COUNT),
        _flag("--tensor-parallel-size -tp", nodes, type=values.positive, metavar="N"),
        _flag("--pipeline-parallel-size -pp", cards, type=values.positive, metavar="N"),
        _flag("--dtype", "the least precision for activations", metavar="TYPE"),
    ]


def _batching() -> list[Flag]:
    context = "tokens in a prompt and its reply; by default the model's"
    size = "1G and 1GB are 10^9 bytes, and 1GiB is 2^30; by default 4GB, fitted"
    in_bytes = "that size in vLLM's units, where 1g is 10^9 bytes and 1G is 2^30"
    idle = "free a model's memory after this long without a request, such as 90s or 10m"
    on_disk = "keep cached prefixes here too, so that they outlast a restart"
    share = "--gpu-memory-utilization --device-memory-utilization"
    return [
        _flag("--max-model-len", context, type=values.context, metavar="N"),
        _flag(
            "--kv-cache-dtype",
            "auto follows --dtype, or else is float16, or integers for rotated, K and IQ weights",
            metavar="TYPE",
        ),
        _flag("--kv-cache-memory", size, metavar="SIZE"),
        _flag("--kv-cache-memory-bytes", in_bytes, dest="kv_cache_memory", **_COUNT),
        _flag(share, "the share of a GPU to use", type=float, metavar="SHARE"),
        _flag("--idle-unload", idle, type=values.duration, metavar="TIME"),
        _flag("--max-num-batched-tokens", "the most tokens in a step", **_COUNT),
        _flag("--max-num-seqs", "the most requests that run at once; others queue", **_COUNT),
        _flag("--enable-prefix-caching", "on by default", action=BooleanOptionalAction),
        _flag("--prefix-cache-dir", on_disk, metavar="FOLDER"),
        _flag("--prefix-cache-size", f"its limit; by default {PREFIX_CACHE_SIZE}", metavar="SIZE"),
        _flag("--speculative-method", "the output is the same with each", metavar="METHOD"),
        _flag("--speculative-model", "a small model of the same family, to draft", metavar="MODEL"),
    ]


def _images() -> list[Flag]:
    limit = 'such as {"image": 4}, which also loads the vision tower at the start; by default 100'
    settings = 'for the image processor, such as {"max_pixels": 1000000}'
    lenient = {"action": Merge, "metavar": "JSON"}
    return [
        _flag("--limit-mm-per-prompt", limit, type=images.counts, **lenient),
        _flag("--language-model-only", "take no images", action=BooleanOptionalAction),
        _flag("--mm-processor-kwargs", settings, type=values.json_value, **lenient),
    ]


def _scaling() -> list[Flag]:
    size, most = "a count, or auto for one on each NUMA node or GPU", "on Ray, autoscale up to this"
    return [
        _flag("--data-parallel-size -dp", size, type=values.count_or_auto, metavar="N"),
        _flag("--data-parallel-routing", "which engine gets a request", metavar="POLICY"),
        _flag("--distributed-executor-backend", "processes, or Ray Serve replicas", metavar="KIND"),
        _flag(
            "--ray-address", "a running cluster; by default a local Ray starts", metavar="ADDRESS"
        ),
        _flag("--max-replicas", most, type=values.positive, metavar="N"),
    ]


def _replies() -> list[Flag]:
    names = "the model's names in the API; by default MODEL"
    defaults = "sampling defaults: the model's, vllm for neutral ones, or a folder"
    return [
        _flag("--served-model-name", names, dest="served_model_names", nargs="+", metavar="NAME"),
        _flag("--chat-template", "a Jinja template to use instead of the model's", **_FILE),
        _flag("--default-chat-template-kwargs", "a request's own override these", **JSON_OBJECT),
        _flag("--generation-config", defaults, metavar="SOURCE"),
        _flag("--override-generation-config", "sampling defaults over those", **JSON_OBJECT),
        _flag("--seed", "makes the series of unseeded replies repeatable", type=int, metavar="N"),
        _flag(
            "--tool-call-parser",
            "the form of tool calls",
            choices=TOOL_CALL_PARSERS,
            metavar="NAME",
        ),
        _flag(
            "--reasoning-parser", "the form of thinking", choices=REASONING_PARSERS, metavar="NAME"
        ),
        _flag("--strict-requests", "refuse a field that is unknown", action=BooleanOptionalAction),
        _flag(
            "--enable-force-include-usage",
            "every stream reports its usage",
            dest="force_include_usage",
            action=BooleanOptionalAction,
        ),
    ]


def _network() -> list[Flag]:
    keys = "require one of these keys; or set TREADLE_API_KEY"
    domains = "hosts from which images are fetched; by default none"
    origins = "web origins that may call the API; by default none"
    return [
        _flag("--host", "the address to listen on", metavar="ADDRESS"),
        _flag("--port", "0 picks a free one", type=int, metavar="N"),
        _flag("--api-key", keys, dest="api_keys", nargs="+", metavar="KEY"),
        _flag("--allowed-origins", origins, nargs="+", type=values.origins, metavar="ORIGIN"),
        _flag("--allowed-media-domains", domains, nargs="+", metavar="HOST"),
        _flag("--allowed-local-media-path", "requests may name images in it", metavar="FOLDER"),
        _flag("--ssl-certfile", "serve HTTPS with this certificate", **_FILE),
        _flag("--ssl-keyfile", "the certificate's private key", **_FILE),
        _flag("--root-path", "the prefix under which a proxy shows the server", metavar="PATH"),
    ]


def _limits() -> list[Flag]:
    queue, drain = "beyond it, requests get 429", "how long open requests may go on after SIGTERM"
    return [
        _flag("--max-logprobs", "the most alternatives for a token", **_COUNT),
        _flag("--max-body-size", "bytes in a request", type=values.size, metavar="SIZE"),
        _flag("--max-queued-requests", queue, type=values.positive, metavar="N"),
        _flag("--shutdown-timeout", drain, type=values.seconds, metavar="SECONDS"),
        _flag("--stall-timeout", "restart an engine that makes no progress for", **_INTERVAL),
        _flag("--keep-alive-interval", "between comments on a quiet stream", **_INTERVAL),
    ]


def _logs() -> list[Flag]:
    off: dict[str, Any] = {"action": "store_false"}
    quiet = "--disable-log-requests --disable-uvicorn-access-log"
    return [
        _flag("--log-level", "the least that is logged", type=str.lower, metavar="LEVEL"),
        _flag(quiet, "no line for each request", dest="log_requests", **off),
        _flag(
            "--disable-access-log-for-endpoints",
            "no line for requests to these paths",
            dest="unlogged_paths",
            type=values.paths,
            metavar="PATH,...",
        ),
        _flag("--disable-log-stats", "no periodic throughput line", dest="log_stats", **off),
        _flag("--log-prompts", "log what users send", action="store_true"),
    ]
