"""How large the KV cache is, and so how long a context can be."""

import logging
from dataclasses import dataclass

from treadle.config import EngineConfig, format_size, parse_size
from treadle.errors import TreadleError

_log = logging.getLogger(__name__)
_USUAL_BYTES = 4_000_000_000


@dataclass(frozen=True)
class CachePlan:
    blocks: int
    context: int
    reason: str


def plan_cache(
    config: EngineConfig,
    model_context: int,
    memory: int,
    weight_bytes: int,
    block_size: int,
    block_bytes: int,
) -> CachePlan:
    context = config.max_model_len or model_context
    if context > model_context:
        raise TreadleError(
            f"--max-model-len {context} is over the model's context of {model_context}. Lower it."
        )
    spare = memory - weight_bytes
    if spare <= 0:
        raise TreadleError(
            f"The weights take {format_size(weight_bytes)} as {config.load_in_low_bit}, and "
            f"{format_size(memory)} is free. Use a smaller --load-in-low-bit or a smaller model."
        )
    one_context = -(-context // block_size) * block_bytes
    if config.kv_cache_memory is not None:
        size, reason = parse_size(config.kv_cache_memory), "set by --kv-cache-memory"
        if size > spare:
            raise TreadleError(
                f"--kv-cache-memory is {format_size(size)}, and the weights leave "
                f"{format_size(spare)}. Lower it."
            )
    else:
        size, reason = min(
            max((_USUAL_BYTES, "the default"), (one_context, "one whole context")),
            (config.max_num_seqs * one_context, "all that --max-num-seqs can fill"),
            (spare // 2, "half of the memory that the weights leave"),
        )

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
