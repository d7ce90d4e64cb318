"""The server process: binds the port, starts the engine, and serves until it is told to stop."""

import asyncio
import errno
import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from hypercorn.asyncio import serve as serve_http
from hypercorn.config import Config

from treadle import TreadleError
from treadle.checkpoints.finding import find_model
from treadle.config import EngineConfig
from treadle.engine.process import EngineProcess
from treadle.logs import log_to_stderr
from treadle.text.frontend import Frontend
from treadle.text.loading import open_tokenizer
from treadle_api.http.app import create_app
from treadle_api.http.service import Service
from treadle_api.settings import ServerSettings

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_BACKLOG = 2048
# For the last errors to reach their clients. One that has stopped reading is not waited for.
_GRACE_SECONDS = 3
# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 120


def serve(config: EngineConfig, settings: ServerSettings) -> None:
    log_to_stderr()
    with _listen(settings.host, settings.port) as listener:
        asyncio.run(_serve(config, listener, settings))


def _listen(host: str, port: int) -> socket.socket:
    """Done first, so that a busy port is reported before a model is downloaded or loaded."""
    if not 0 <= port <= 65535:
        raise TreadleError(f"--port must be from 0 to 65535, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TreadleError(f"Port {port} is in use. Choose another with --port.") from None
        raise TreadleError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Check --host and --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _serve(config: EngineConfig, listener: socket.socket, settings: ServerSettings) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    service = Service(settings, EngineProcess())
    name = service.model_name
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async def get_ready(folder: Path) -> None:
        tokenizer = await _in_background(lambda: open_tokenizer(config, folder))
        service.frontend = Frontend(folder, tokenizer, await service.engine.ready)
        gc.freeze()  # a full collection of the imported modules would pause every stream
        context = service.frontend.limits.max_model_len
        _log.info("Ready: %s at %s/v1, with a context of %d tokens", name, url, context)

    async def run_engine() -> None:
        async with asyncio.TaskGroup() as tasks:
            folder = await _in_background(lambda: find_model(config))
            tasks.create_task(service.engine.run(config, folder))
            tasks.create_task(get_ready(folder))

    engine = asyncio.create_task(run_engine())
    engine.add_done_callback(lambda _: stopping.set())
    app = create_app(service)
    http = asyncio.create_task(
        serve_http(app, _http_config(listener), shutdown_trigger=stopping.wait)  # type: ignore[arg-type]
    )
    http.add_done_callback(lambda _: stopping.set())
    await stopping.wait()
    # The engine goes first: each open request then ends with an error, not with silence.
    engine.cancel()
    await asyncio.wait([engine])
    await asyncio.wait([http], timeout=_GRACE_SECONDS)
    if http.done():
        http.result()
    if not engine.cancelled() and isinstance(failure := engine.exception(), ExceptionGroup):
        raise failure.exceptions[0]


async def _in_background(work: Callable[[], _Result]) -> _Result:
    """Like asyncio.to_thread, but stopping the server does not wait for the work to end."""
    result: Future[_Result] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def _http_config(listener: socket.socket) -> Config:
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog = _BACKLOG
    config.keep_alive_timeout = _KEEP_ALIVE_SECONDS
    config.errorlog = logging.getLogger("hypercorn.error")
    return config
