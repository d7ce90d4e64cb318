"""A server in a child process, on a free loopback port, for as long as it is needed."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from treadle import TreadleError

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.1
_SHUTDOWN_SECONDS = 15


class ServerStartError(TreadleError):
    """The server exited before it was ready."""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log: Path

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]


def treadle_command(model: str, flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "treadle_api", "serve", model, *flags]


@contextmanager
def running_server(command: Sequence[str], hf_token: str | None = None) -> Iterator[Server]:
    """Run `command --port PORT` and wait for its /health, however long the model takes to load."""
    port = _free_port()
    with _unwinding_on_signals(), tempfile.NamedTemporaryFile(suffix=".log") as log:
        # In a session of its own, so that Ctrl-C is for the caller to interpret.
        process = subprocess.Popen(
            [*command, *([f"--hf-token={hf_token}"] if hf_token else []), "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server = Server(f"http://{_HOST}:{port}", process.pid, Path(log.name))
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    output = server.log.read_text(errors="replace").strip()
                    last_line = output.rpartition("\n")[2] or "no output"
                    raise ServerStartError(
                        f"the server exited with code {process.returncode}: {last_line}"
                    )
                time.sleep(_POLL_SECONDS)
            yield server
        finally:
            _stop(process, server)


def _stop(process: subprocess.Popen[bytes], server: Server) -> None:
    if process.poll() is not None:
        return
    family = server.processes()
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SHUTDOWN_SECONDS)
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default these skip `finally` blocks, which would leave the server running."""
    numbers = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    previous = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    for number in previous:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _is_healthy(port: int) -> bool:
    try:
        with closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
