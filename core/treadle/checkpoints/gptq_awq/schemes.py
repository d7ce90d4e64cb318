"""What a checkpoint says about its own quantization. It is checked before weights are fetched."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import read_json, whole_numbers
from treadle.errors import TreadleError, describe

_METHODS = ("gptq", "awq", "compressed-tensors", "mxfp4")
_GROUP_SIZE = 32  # the canonical weight's, whose module would import torch
# Early GPTQ and AWQ tools wrote a file of their own.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    method: str
    group_sizes: tuple[int, ...]  # a size under 1 stands for the whole row
    is_symmetric: bool = False
    zeros_are_one_less: bool = False  # as in GPTQ's first format
    rounds_activations: bool = False


def read_scheme(folder: Path) -> Scheme | None:
    path = folder / "config.json"
    config = read_json(path)
    settings = config.get("quantization_config") or config.get("compression_config")
    try:
        for name, method in _OWN_FILES.items():
            if not settings and (folder / name).exists():
                settings = {"quant_method": method, **read_json(path := folder / name)}
        if not settings:
            return None
        method = _allow(settings, "quant_method", *_METHODS)
        if method == "mxfp4":
            return Scheme(method=method, group_sizes=(_GROUP_SIZE,))
        return {"gptq": _gptq, "awq": _awq}.get(method, _compressed)(settings)
    except (AttributeError, KeyError, TypeError) as error:
        raise TreadleError(
            f"The quantization settings in {path} are not valid ({describe(error)}). Correct them."
        ) from error


def check_declared(declared: str | None, method: str | None) -> None:
    """--quantization only states what the checkpoint is. vLLM's names may add a kernel's."""
    name = (declared or "none").lower().removesuffix("_marlin").replace("_", "-")
    if name.removeprefix("gpt-oss-") not in ("none", method):
        raise TreadleError(
            f"--quantization is {declared}, and the checkpoint is {method or 'not'}. "
            "Leave it out: --load-in-low-bit quantizes a model as it loads."
        )


def _gptq(settings: Mapping[str, Any]) -> Scheme:
    is_symmetric = bool(settings.get("sym", True))
    _check_bits(settings["bits"], is_symmetric)
    for key in ("is_marlin_format", "rotation", "adapter"):
        _allow(settings, key, None, False, {})
    _allow(settings, "pack_dtype", None, "int32")
    formats = [
        _allow(settings, k, None, "gptq", "gptq_v2") for k in ("checkpoint_format", "format")
    ]
    return Scheme(
        method="gptq",
        group_sizes=(_group_size(settings.get("group_size", -1)),),
        # Rules for single modules may make some of them asymmetric.
        is_symmetric=is_symmetric and not settings.get("dynamic"),
        zeros_are_one_less=(formats[0] or formats[1]) != "gptq_v2",
    )


def _awq(settings: Mapping[str, Any]) -> Scheme:
    for key in ("bits", "w_bit"):
        _allow(settings, key, None, 4)
    for key in ("version", "format"):
        _allow(settings, key, None, "gemm")
    _allow(settings, "zero_point", None, True)
    if settings.get("backend") == "llm-awq":
        raise _unsupported("backend", "llm-awq", "autoawq")
    size = settings.get("group_size", settings.get("q_group_size", 128))
    return Scheme(method="awq", group_sizes=(_group_size(size),))


def _compressed(settings: Mapping[str, Any]) -> Scheme:
    formats = "pack-quantized", "int-quantized", "naive-quantized"
    _allow(settings, "format", *formats, "mixed-precision")
    _allow(settings, "quantization_status", None, "compressed", "frozen")
    _allow(settings, "transform_config", None, {})
    _allow(settings.get("sparsity_config") or {}, "format", None, "dense")
    groups, sizes = settings["config_groups"].values(), []
    for group in groups:
        weights = group["weights"]
        _allow(group, "format", None, *formats)
        _allow(weights, "type", None, "int")
        _allow(weights, "strategy", None, "group", "channel", "tensor")
        _check_bits(weights["num_bits"], weights.get("symmetric", True))
        sizes.append(_group_size(weights.get("group_size") or -1))
    rounded = (g.get(side) for g in groups for side in ("input_activations", "output_activations"))
    return Scheme(
        method="compressed-tensors",
        group_sizes=tuple(sizes),
        is_symmetric=all(group["weights"].get("symmetric", True) for group in groups),
        rounds_activations=any(rounded) or bool(settings.get("kv_cache_scheme")),
    )


def _check_bits(bits: object, is_symmetric: bool) -> None:
    if bits not in (4, 8):
        raise _unsupported("bits", bits, "4 or 8")
    if bits == 8 and not is_symmetric:
        raise _unsupported("bits", "8 with zero points", "4, or a symmetric 8")


def _group_size(value: Any) -> int:
    if (size := whole_numbers(value)) > 0 and size % _GROUP_SIZE:
        raise _unsupported("group_size", size, f"a multiple of {_GROUP_SIZE}")
    return int(size)


def _allow(settings: Mapping[str, Any], key: str, *allowed: object) -> Any:
    value = settings.get(key)
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise _unsupported(key, value, " or ".join(str(a) for a in allowed if a) or "none")
    return value


def _unsupported(key: str, value: object, supported: str) -> TreadleError:
    return TreadleError(
        f"The checkpoint is quantized with {key} {str(value)[:40]}, which is not supported. "
        f"Use one with {supported}, or the unquantized model with --load-in-low-bit."
    )
