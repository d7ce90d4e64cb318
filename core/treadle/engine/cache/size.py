"""How large the KV cache is, and so how long a context can be."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from treadle.config import EngineConfig, format_size, parse_size
from treadle.errors import TreadleError

_log = logging.getLogger(__name__)
_USUAL_BYTES = 4_000_000_000
_WEIGHTS_SHARE = 0.95  # loading, the steps and the least of caches need the rest


@dataclass(frozen=True)
class CachePlan:
    blocks: int
    context: int
    reason: str


def usable_memory(config: EngineConfig, memory: int, on_card: bool) -> int:
    """For the weights and the cache together."""
    return int(memory * config.gpu_memory_utilization) if on_card else memory


def check_weights_fit(
    config: EngineConfig, memory: int, on_card: bool, sizes: Callable[[str], dict[str, int]]
) -> None:
    """`sizes` gives the bytes in each format, for a value of --load-in-low-bit."""
    usable, asked = usable_memory(config, memory, on_card), sizes(config.load_in_low_bit)
    room = usable * _WEIGHTS_SHARE
    if sum(asked.values()) <= room:
        return
    totals = {format: sum(sizes(format).values()) for format in ("bf16", "sym_int8", "sym_int4")}
    if fitting := next((format for format, total in totals.items() if total <= room), None):
        remedy = f"Use --load-in-low-bit {fitting}, which takes {format_size(totals[fitting])}"
    else:
        remedy = f"No format takes under {format_size(totals['sym_int4'])}: use a smaller model"
    raise TreadleError(
        f"The weights take {format_size(sum(asked.values()))} as {' and '.join(asked)}, and there "
        f"is room for {format_size(room)} of them in the {format_size(memory)} that is free"
        f"{' (see --gpu-memory-utilization)' if on_card else ''}. {remedy}."
    )


def plan_cache(
    config: EngineConfig,
    model_context: int,
    memory: int,
    weight_bytes: int,
    block_size: int,
    block_bytes: int,
    on_card: bool = False,
) -> CachePlan:
    """`memory` is what is free. A card has no other use for it, so there the cache takes more."""
    context = config.max_model_len or model_context
    if context > model_context:
        raise TreadleError(
            f"--max-model-len {context} is over the model's context of {model_context}. Lower it."
        )
    spare = memory - weight_bytes
    one_context = -(-context // block_size) * block_bytes
    if config.kv_cache_memory is not None:
        size, reason = parse_size(config.kv_cache_memory), "set by --kv-cache-memory"
        if size > spare:
            raise TreadleError(
                f"--kv-cache-memory is {format_size(size)}, and the weights leave "
                f"{format_size(spare)}. Lower it."
            )
    else:
        limits = [(config.max_num_seqs * one_context, "all that --max-num-seqs can fill")]
        if on_card:
            share = usable_memory(config, memory, on_card) - weight_bytes
            limits.append((max(0, share), "what --gpu-memory-utilization leaves"))
        else:
            limits.append(max((_USUAL_BYTES, "the default"), (one_context, "one whole context")))
            room = (spare // 2, "half of the memory that the weights leave")
            # A context that was asked for may take more than half, if it fits.
            asked = config.max_model_len and one_context <= spare * 0.9
            limits.append(max(room, (one_context if asked else 0, "one whole context")))
        size, reason = min(limits)

    blocks = size // block_bytes
    if (tokens := blocks * block_size) < context:
        if config.max_model_len or blocks == 0:
            raise TreadleError(
                f"A KV cache of {format_size(size)} holds {tokens} tokens, and a context of "
                f"{context} needs {format_size(one_context)}. "
                "Raise --kv-cache-memory or lower --max-model-len."
            )
        _log.warning(
            "The context is %d tokens, not the model's %d, as the KV cache holds no more. "
            "Raise --kv-cache-memory for a longer one.",
            *(tokens, context),
        )
    return CachePlan(blocks, min(context, tokens), reason)
