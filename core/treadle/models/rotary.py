"""Rotary frequencies, computed in float32 as the models were trained with them."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from treadle.errors import TreadleError


def rotary_frequencies(settings: Mapping[str, Any], head_size: int) -> tuple[float, ...]:
    if settings.get("partial_rotary_factor", 1) != 1:
        raise TreadleError("The model's partial_rotary_factor is not supported. Use another model.")
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
    frequencies = 1.0 / settings["rope_theta"] ** exponents
    match kind := settings.get("rope_type", "default"):
        case "default":
            pass
        case "linear":
            frequencies = frequencies / settings["factor"]
        case "llama3":
            # Waves that turn often within the original context stay, and the slow ones stretch.
            turns = frequencies * settings["original_max_position_embeddings"] / math.tau
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = (1 - kept) * frequencies / settings["factor"] + kept * frequencies
        case _:
            raise TreadleError(
                f"The model's rotary scaling, {kind!r}, is not supported. "
                "Use a model with none, or with linear or llama3."
            )
    return tuple(frequencies.tolist())
