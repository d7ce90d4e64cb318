"""Finds the model, runs its engines, and makes the service ready."""

import asyncio
import gc
import logging
from pathlib import Path

from treadle.config import EngineConfig
from treadle.text.frontend import Frontend
from treadle.text.tokenizer import Tokenizer
from treadle_api.background import in_background
from treadle_api.http.service import Service

_log = logging.getLogger(__name__)


async def run_model(service: Service, config: EngineConfig, url: str) -> None:
    """Runs until it is cancelled, or until the engines fail."""
    engine = service.engine
    try:
        async with asyncio.TaskGroup() as tasks:
            folder = await in_background(lambda: _find_model(config))
            tasks.create_task(engine.run(config, folder))
            tokenizer = await in_background(lambda: _open_tokenizer(config, folder))
            engine.use_tokenizer(tokenizer.to_json)
            limits = await asyncio.shield(engine.ready)
            frontend = await in_background(lambda: Frontend(folder, tokenizer, limits, config))
            service.start(frontend)
            gc.freeze()  # a full collection of the imported modules would pause every stream
            name, context = service.model_name, limits.max_model_len
            _log.info("Ready: %s at %s/v1, with a context of %d tokens", name, url, context)
            await service.throughput.watch(service.settings.log_stats)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


# These two import slow libraries, which must not keep the port from answering.
def _find_model(config: EngineConfig) -> Path:
    from treadle.checkpoints.finding import find_model

    return find_model(config)


def _open_tokenizer(config: EngineConfig, folder: Path) -> Tokenizer:
    from treadle.text.loading import open_tokenizer

    return open_tokenizer(config, folder)
