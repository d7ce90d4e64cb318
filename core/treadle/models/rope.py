"""Rotary frequencies, computed in float32 as the models were trained with them."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.backend import Rotary
from treadle.models.config import unsupported

_log = logging.getLogger(__name__)
_ORIGINAL = "original_max_position_embeddings"
_KNOWN_SETTINGS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attention_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned"),
    # transformers ignores the first two. The others matter only to the positions of an image.
    *("attn_factor", "max_position_embeddings", "mrope_section", "mrope_interleaved"),
}


def settle_context(config: Any, max_model_len: int | None, log: bool) -> int:
    """The longest sequence that the model serves. It leaves longrope with one set of factors."""
    stated, ropes = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    kinds, contexts = getattr(config, "layer_types", None) or [], []
    for settings in [ropes[kind] for kind in dict.fromkeys(kinds) if kind in ropes] or [ropes]:
        context = stated
        if _kind(settings) == "yarn":
            # Models are told to add yarn to their config and to leave the stated context alone.
            context = max(stated, int(settings[_ORIGINAL] * _factor(settings, stated)))
        elif _kind(settings) == "longrope":
            settings["long_factor"], context = _longrope(settings, stated, max_model_len, log)
        contexts.append(context)
    return int(min(contexts))


def read_rotary(settings: Mapping[str, Any], head_size: int, context: int) -> Rotary:
    """`context` is the one that the config states."""
    settings = {name: value for name, value in settings.items() if value is not None}
    kind = _kind(settings)
    size, amplitude = int(head_size * settings.get("partial_rotary_factor", 1)), 1.0
    if size % 2 or not 0 < size <= head_size:
        raise unsupported("number of rotary dimensions", size)
    periods = settings["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    match kind:
        case "default":
            if settings.get("factor", 1) != 1:
                raise unsupported("rotary factor without a rope_type", settings["factor"])
            frequencies = 1 / periods
        case "linear":
            frequencies = 1 / periods / settings["factor"]
        case "llama3":
            frequencies = _llama3(settings, 1 / periods)
        case "yarn":
            factor = _factor(settings, context)
            frequencies, amplitude = _yarn(settings, periods, factor), _yarn_gain(settings, factor)
        case "longrope":
            factor = max(1, _factor(settings, context))
            amplitude = math.sqrt(1 + math.log(factor) / math.log(settings[_ORIGINAL]))
            frequencies = 1 / (torch.tensor(settings["long_factor"], dtype=torch.float32) * periods)
        case "proportional":
            # The fast waves of a whole head. The slow ones stand still.
            slower = settings["rope_theta"] ** (torch.arange(0, size, 2.0) / head_size)
            frequencies = torch.zeros(head_size // 2)
            frequencies[: size // 2] = 1 / slower / settings.get("factor", 1)
        case _:
            raise unsupported(
                "rotary scaling", kind, "linear, llama3, yarn, longrope or proportional"
            )
    for name in sorted(settings.keys() - _KNOWN_SETTINGS):
        raise unsupported(f"rotary setting {name}", settings[name])
    if kind in ("yarn", "longrope"):
        amplitude = float(settings.get("attention_factor", amplitude))
    if not frequencies.isfinite().all():
        raise ValueError("its rotary settings give frequencies that are not finite")
    turns = tuple(frequencies.tolist())
    return Rotary(frequencies=turns, head_size=head_size, amplitude=amplitude)


def _kind(settings: Mapping[str, Any]) -> str:
    kind = settings.get("rope_type") or "default"
    return str(settings.get("type") or kind if kind == "default" else kind)


def _factor(settings: Mapping[str, Any], context: int) -> float:
    factor = settings.get("factor")
    return float(context / settings[_ORIGINAL] if factor is None else factor)


def _llama3(settings: Mapping[str, Any], frequencies: Tensor) -> Tensor:
    """Waves that turn often within the original context stay, and the slow ones stretch."""
    turns = frequencies * settings[_ORIGINAL] / math.tau
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept: Tensor = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / float(settings["factor"]) + kept * frequencies


def _yarn(settings: Mapping[str, Any], periods: Tensor, factor: float) -> Tensor:
    """The same idea, but the blend is linear in a wave's index."""

    def index_of(turns: float) -> float:
        period = settings[_ORIGINAL] / (turns * math.tau)
        return len(periods) * math.log(period, settings["rope_theta"])

    first, last = (
        index_of(settings.get("beta_fast") or 32),
        index_of(settings.get("beta_slow") or 1),
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(periods) - 1)
    stretched = ((torch.arange(len(periods)) - first) / (last - first or 0.001)).clamp(0, 1)
    return stretched / (factor * periods) + (1 - stretched) / periods


def _yarn_gain(settings: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(1, factor))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth


def _longrope(
    settings: Mapping[str, Any], context: int, max_model_len: int | None, log: bool
) -> tuple[list[float], int]:
    """Cached keys cannot change their factors as a sequence grows, so one set serves them all."""
    original = settings[_ORIGINAL]
    if settings["short_factor"] == settings["long_factor"]:
        return settings["long_factor"], context
    if min(max_model_len or 0, context) > original:
        _log.warning(
            "Rotary scaling: longrope's long factors for every request, as --max-model-len is "
            "over %d. Shorter requests can get other answers than they would without it.",
            original,
        )
        return settings["long_factor"], context
    if log and context > original:
        _log.info(
            "Rotary scaling: longrope's short factors, which serve %d tokens. "
            "A --max-model-len of up to %d takes the long ones.",
            *(original, context),
        )
    return settings["short_factor"], min(original, context)
