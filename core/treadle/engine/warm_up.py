"""Runs every op before any request does, so that a broken kernel stops the start."""

import time

from treadle.engine.batching import make_batch
from treadle.engine.cache.manager import CacheManager
from treadle.engine.cache.size import WARM_UP_TOKENS
from treadle.engine.model import Model
from treadle.engine.sampling import draw_tokens
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Sequence
from treadle.errors import TreadleError, describe
from treadle.messages import Job


def warm_up(model: Model) -> float:
    """Returns the seconds that a token takes in a large batch."""
    large = min(WARM_UP_TOKENS, model.limits.max_model_len)
    _try_batch(model, 1)  # kernels change their method with the size of the batch
    start = time.perf_counter()
    _try_batch(model, large)
    return (time.perf_counter() - start) / large


def _try_batch(model: Model, tokens: int) -> None:
    cache_ops = model.kernels.cache
    prompt = [token % model.limits.vocab_size for token in range(tokens)]
    sequence = Sequence(Job(id=0, prompt=prompt, max_tokens=1, temperature=1, top_p=0.9))
    scheduler = Scheduler(CacheManager(model.cache_shape), 1, lambda _: tokens, speculate=False)
    scheduler.add(sequence)
    slices = scheduler.schedule().slices
    try:
        logits = model.step(make_batch(slices, cache_ops.block_size))
        [[draw]] = draw_tokens(slices, logits, model.kernels.sampler)
        for cache, blocks in zip(model.caches.groups, model.cache_shape.blocks, strict=True):
            cache_ops.copy_block(cache, 0, min(1, blocks - 1))
    except Exception as error:
        raise TreadleError(
            f"The backend failed its start-up test on {tokens} tokens ({describe(error)}). "
            "Reinstall it, or choose another with --backend."
        ) from error
    if draw.token < 0:
        raise TreadleError(
            f"The model gave non-finite logits in its start-up test on {tokens} tokens. "
            "Check the checkpoint, or try --kv-cache-dtype bfloat16, which has a wider range."
        )
