"""The server process: binds the port, starts the engine, and serves until it is told to stop."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from hypercorn.asyncio import serve as serve_http
from hypercorn.config import Config

from treadle.config import EngineConfig
from treadle.engine.process import EngineProcess
from treadle.logs import log_to_stderr
from treadle.text.frontend import Frontend
from treadle.text.tokenizer import Tokenizer
from treadle_api.http.app import create_app
from treadle_api.http.service import Service
from treadle_api.listener import http_config, listen, url_of
from treadle_api.settings import ServerSettings

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
# For the last errors to reach their clients. One that has stopped reading is not waited for.
_GRACE_SECONDS = 2
_LOADER = "treadle-loader"


def serve(config: EngineConfig, settings: ServerSettings) -> None:
    log_to_stderr(settings.log_level)
    # It warns of each write to a client that has just left.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    # First, so that a busy port is reported before a model is downloaded or loaded.
    with listen(settings) as listener:
        url, host = url_of(listener, settings), listener.getsockname()[0]
        http = http_config(listener, settings)
    if not settings.api_keys and not ipaddress.ip_address(host).is_loopback:
        _log.warning("Anyone who can reach %s can use this server. Set --api-key.", url)
    asyncio.run(_serve(config, settings, http, url))
    if any(thread.name == _LOADER for thread in threading.enumerate()):
        # A usual exit aborts the process if that thread is inside a library's C++.
        logging.shutdown()
        os._exit(0)


async def _serve(config: EngineConfig, settings: ServerSettings, http: Config, url: str) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_report_unless_a_clients_fault)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, signals.put_nowait, number)

    service = Service(settings, EngineProcess(settings.stall_timeout), config.max_num_seqs)
    app, closing = create_app(service), asyncio.Event()
    listening = asyncio.create_task(serve_http(app, http, shutdown_trigger=closing.wait))  # type: ignore[arg-type]
    model = asyncio.create_task(_run_model(service, config, url))
    stop = asyncio.create_task(_drain_when_told(service, signals))
    await asyncio.wait([listening, model, stop], return_when=asyncio.FIRST_COMPLETED)
    # The engine goes first: each open request then ends with an error, not with silence.
    model.cancel()
    await asyncio.wait([model])
    closing.set()
    await asyncio.wait([listening], timeout=_GRACE_SECONDS)
    if listening.done():
        listening.result()
    if not model.cancelled() and isinstance(failure := model.exception(), ExceptionGroup):
        raise failure.exceptions[0]


async def _run_model(service: Service, config: EngineConfig, url: str) -> None:
    engine = service.engine
    async with asyncio.TaskGroup() as tasks:
        folder = await _in_background(lambda: _find_model(config))
        tasks.create_task(engine.run(config, folder))
        tokenizer = await _in_background(lambda: _open_tokenizer(config, folder))
        limits = await asyncio.shield(engine.ready)
        service.start(await _in_background(lambda: Frontend(folder, tokenizer, limits, config)))
        gc.freeze()  # a full collection of the imported modules would pause every stream
        name, context = service.model_name, limits.max_model_len
        _log.info("Ready: %s at %s/v1, with a context of %d tokens", name, url, context)
        await service.throughput.watch(service.settings.log_stats)


async def _drain_when_told(service: Service, signals: asyncio.Queue[int]) -> None:
    await signals.get()
    timeout = service.settings.shutdown_timeout
    if count := service.open_requests:
        message = "Stopping within %g s, once open requests end (%d). Signal again to stop now."
        _log.info(message, timeout, count)
    waits = [asyncio.create_task(service.drain()), asyncio.create_task(signals.get())]
    await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    if count := service.open_requests:
        _log.warning("Ending the requests that are still open (%d) with an error", count)


# These two import slow libraries, which must not keep the port from answering.
def _find_model(config: EngineConfig) -> Path:
    from treadle.checkpoints.finding import find_model

    return find_model(config)


def _open_tokenizer(config: EngineConfig, folder: Path) -> Tokenizer:
    from treadle.text.loading import open_tokenizer

    return open_tokenizer(config, folder)


async def _in_background(work: Callable[[], _Result]) -> _Result:
    """Like asyncio.to_thread, but stopping the server does not wait for the work to end."""
    result: Future[_Result] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name=_LOADER, daemon=True).start()
    return await asyncio.wrap_future(result)


def _report_unless_a_clients_fault(
    loop: asyncio.AbstractEventLoop, context: dict[str, Any]
) -> None:
    """Hypercorn lets these escape when a connection ends untidily."""
    untidy = (ssl.SSLError, ConnectionError, TimeoutError, asyncio.CancelledError)
    if not isinstance(context.get("exception"), untidy):
        loop.default_exception_handler(context)
