"""The engine's settings. The server's flags and `LLM`'s arguments both end up here."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import TreadleError

FORMATS = (
    *("sym_int4", "asym_int4", "nf4", "sym_int8", "fp8_e5m2", "fp8_e4m3"),
    *("fp16", "bf16", "fp32", "rot_int4", "rot_int8"),
)
FINE_FORMATS = ("sym_int8", "rot_int8", "fp16", "bf16", "fp32")  # enough for an embedder
CACHE_DTYPES = ("float16", "bfloat16", "float32", "int8", "int16")

CHOICES: dict[str, tuple[str, ...]] = {
    "load_in_low_bit": ("auto", *FORMATS),
    "model_impl": ("auto", "treadle", "transformers"),
    "task": ("auto", "generate", "embed", "score", "pooling"),
    "load_format": ("auto", "safetensors", "pt", "gguf"),
    "dtype": ("auto", "float16", "bfloat16", "float32"),
    "kv_cache_dtype": ("auto", *CACHE_DTYPES, "rot_int8"),
    "speculative_method": ("auto", "ngram", "draft", "mtp", "off"),
}
# ipex-llm's and vLLM's other names for the same things.
_ALIASES = {
    "load_in_low_bit": {"fp8": "fp8_e5m2", "woq_int4": "sym_int4"},
    "task": {"embedding": "embed", "classify": "score", "rerank": "score"},
    "load_format": {"hf": "auto"},
    "model_impl": {"vllm": "treadle"},
    "dtype": {"half": "float16", "float": "float32"},
}
# For names that are not supported, where the nearest in spelling is not the nearest in meaning.
_NEAREST = {
    "load_in_low_bit": {
        r"q4_0|(gguf_)?i?q[123].*|int4": "sym_int4",
        r"q4_1|(gguf_)?q4_?k.*": "asym_int4",
        r"nf3|(mixed_)?fp4": "nf4",
        r"(gguf_)?q[568].*|a?sym_int[568]|int8": "sym_int8",
        r"fp6.*|mixed_fp8": "fp8_e4m3",
        r"half|f(loat)?16": "fp16",
        r"bfloat16": "bf16",
    },
    "kv_cache_dtype": {r"fp8.*": "int8"},
}
_COUNTS = (
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "threads",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "num_speculative_tokens",
    "max_loras",
    "max_cpu_loras",
    "max_lora_rank",
)
_JSON_OBJECTS = (
    *("hf_overrides", "default_chat_template_kwargs", "override_generation_config"),
    *("limit_mm_per_prompt", "mm_processor_kwargs"),
)
_USUAL_MOST_IMAGES = 100
_MOST_THREADS = 4096
PREFIX_CACHE_SIZE = "20GB"


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = field(default=None, repr=False)
    hf_overrides: dict[str, Any] = field(default_factory=dict, hash=False)  # of config.json
    tokenizer: str | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    allowed_media_domains: Sequence[str] = ()  # the hosts from which images are fetched
    allowed_local_media_path: str | None = None
    model_impl: str = "auto"
    trust_remote_code: bool = False
    code_revision: str | None = None
    task: str = "auto"
    load_format: str = "auto"
    quantization: str | None = None
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = field(default_factory=dict, hash=False)
    seed: int | None = None
    backend: str = "auto"
    backend_options: dict[str, str] = field(default_factory=dict, hash=False)
    device: str = "auto"
    cpu_isa: str = "auto"
    load_in_low_bit: str = "auto"
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    kv_cache_memory: int | str | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    prefix_cache_dir: str | None = None
    prefix_cache_size: int | str | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int = 512
    max_num_seqs: int = 128
    threads: int | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    speculative_method: str = "auto"
    speculative_model: str | None = None
    num_speculative_tokens: int | None = None
    limit_mm_per_prompt: dict[str, Any] = field(default_factory=dict, hash=False)
    language_model_only: bool = False
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    enable_lora: bool = False
    max_loras: int = 8
    max_cpu_loras: int = 8
    max_lora_rank: int = 512

    def __post_init__(self) -> None:
        for name in CHOICES:
            object.__setattr__(self, name, _choose(name, getattr(self, name)))
        share = self.gpu_memory_utilization
        if not (isinstance(share, int | float) and 0 < share <= 1):
            raise TreadleError(
                f"--gpu-memory-utilization must be over 0 and at most 1, not {share!r}."
            )
        for name in _COUNTS:
            value, most = getattr(self, name), _MOST_THREADS if name == "threads" else 2**31 - 1
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise TreadleError(f"{flag(name)} must be from 1 to {most}, not {value!r}.")
        if not isinstance(self.trust_remote_code, bool):  # "false" must not count as trust
            raise TreadleError("trust_remote_code must be True or False.")
        if self.speculative_method == "draft" and not self.speculative_model:
            raise TreadleError("--speculative-method draft needs a --speculative-model. Give one.")
        if self.kv_cache_memory is not None:
            parse_size(self.kv_cache_memory)
        if "," in self.device and not all(":" in name for name in self.devices):
            raise TreadleError("--device must be one name, or a list of cards like xpu:0,xpu:2.")
        self._check_disk_cache()
        options = self.backend_options
        if not isinstance(options, dict) or not all(
            isinstance(text, str) for text in (*options, *options.values())
        ):
            raise TreadleError('backend_options must be a dict of strings, like {"key": "4"}.')
        for name in _JSON_OBJECTS:
            object.__setattr__(self, name, json_object(name, getattr(self, name)))
        domains = self.allowed_media_domains or ()
        domains = domains.split() if isinstance(domains, str) else domains
        object.__setattr__(self, "allowed_media_domains", tuple(domains))
        object.__setattr__(self, "hf_token", _token(self.hf_token))
        if "image" in self.limit_mm_per_prompt and image_limit(self.limit_mm_per_prompt) is None:
            raise TreadleError('--limit-mm-per-prompt must give a count, like {"image": 4}.')

    @property
    def max_images(self) -> int:
        """In one prompt, if the model takes any."""
        limit = 0 if self.language_model_only else image_limit(self.limit_mm_per_prompt)
        return _USUAL_MOST_IMAGES if limit is None else limit

    @property
    def cards(self) -> int:
        """Those of one engine, if it runs on GPUs. As in vLLM, the two sizes multiply."""
        return self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def split_flags(self) -> str:
        """The flags that ask for several cards, for a message."""
        sizes = ((n, getattr(self, n)) for n in ("pipeline_parallel_size", "tensor_parallel_size"))
        return " with ".join(f"{flag(name)} {size}" for name, size in sizes if size > 1)

    @property
    def devices(self) -> tuple[str, ...]:
        """--device may list cards, like xpu:0,xpu:2."""
        return tuple(dict.fromkeys(name.strip() for name in self.device.split(",")))

    def _check_disk_cache(self) -> None:
        if self.prefix_cache_dir:
            object.__setattr__(self, "prefix_cache_dir", os.fspath(self.prefix_cache_dir))
            if not self.enable_prefix_caching:
                raise TreadleError(
                    "--prefix-cache-dir needs the cache that --no-enable-prefix-caching turns off. "
                    "Leave one of them out."
                )
        if self.prefix_cache_size is not None:
            if not parse_size(self.prefix_cache_size):
                raise TreadleError("--prefix-cache-size is 0. Raise it, or leave both flags out.")
            if not self.prefix_cache_dir:
                raise TreadleError("--prefix-cache-size needs a --prefix-cache-dir. Give one.")

    @property
    def draft_config(self) -> "EngineConfig | None":
        """The settings of the draft model, if there is to be one."""
        if not self.speculative_model or self.speculative_method not in ("auto", "draft"):
            return None
        shared = ("download_dir", "hf_token", "load_in_low_bit", "max_num_batched_tokens")
        settings = {name: getattr(self, name) for name in (*shared, "gpu_memory_utilization")}
        settings |= {
            "speculative_method": "off",
            "model_impl": "treadle",
            "language_model_only": True,
        }
        return EngineConfig(model=self.speculative_model, **settings)

    @property
    def cache_dtypes(self) -> tuple[str, ...]:
        """Those that will do, best first. --dtype is a least precision, which float32 meets too."""
        if self.kv_cache_dtype != "auto":
            return (self.kv_cache_dtype,)
        return "float16" if self.dtype == "auto" else self.dtype, "float32"


def _choose(name: str, value: object) -> str:
    text, choices = str(value), CHOICES[name]
    if (chosen := _ALIASES.get(name, {}).get(text, text)) in choices:
        return chosen
    text = text.lower()
    nearest = [to for like, to in _NEAREST.get(name, {}).items() if re.fullmatch(like, text)]
    least_likeness = 0 if name == "load_in_low_bit" else 0.6
    nearest += difflib.get_close_matches(text, choices[1:], n=1, cutoff=least_likeness)
    hint = f" The nearest is {nearest[0]}." if nearest else ""
    raise TreadleError(
        f"{flag(name)} {value!r} is not supported.{hint} Use one of: {', '.join(choices)}."
    )


def image_limit(limits: Mapping[str, Any]) -> int | None:
    """From --limit-mm-per-prompt, which is like {"image": 4} or {"image": {"count": 4}}."""
    count = limits.get("image")
    count = count.get("count") if isinstance(count, dict) else count
    return count if type(count) is int and 0 <= count < 2**31 else None


def json_object(name: str, value: object) -> dict[str, Any]:
    """A copy, as it will be once it has crossed to an engine's process."""
    try:
        return {} if value is None else dict(json.loads(json.dumps({**value})))  # type: ignore[dict-item]
    except (TypeError, ValueError):
        raise TreadleError(f'{flag(name)} must be a JSON object, like {{"key": 4}}.') from None


def _token(value: object) -> str | None:
    """As in vLLM, True asks for the token that is stored, which is used anyway."""
    if value is None or value is True:
        return None
    # Checked here, because an HTTP library would quote a bad header in its error.
    if not (isinstance(value, str) and re.fullmatch(r"[!-~]*", value.strip())):
        raise TreadleError("--hf-token has a character that no token has. Copy it again.")
    return value.strip() or None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Objects within objects are merged too."""
    result = dict(base)
    for key, value in changes.items():
        are_objects = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if are_objects else value
    return result


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_options(pairs: Iterable[str]) -> dict[str, str]:
    """The values of `--backend-option`. As with other flags, the last for a key wins."""
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise TreadleError(f"--backend-option {pair!r} is malformed. Write it as key=value.")
        options[key] = value
    return options


def parse_size(size: int | str) -> int:
    """Bytes in "512MB" (powers of 1,000), "2GiB" (powers of 1,024) or a plain number."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise TreadleError(f"{size!r} is not a size. Write it like 512MB or 4GiB.")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))


def format_size(size: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if size >= s), ("kB", 1e3))
    return f"{size / scale:.1f} {unit}"
