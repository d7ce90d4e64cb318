"""The engine process. Its one argument is the descriptor of its socket to the server."""

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.engine import wire
from treadle.engine.messages import Cancel, Job
from treadle.errors import describe
from treadle.logs import log_to_stderr
from treadle.resources import choose_threads

if TYPE_CHECKING:
    from treadle.engine.engine import Engine


class _Server:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._decoder: wire.Decoder[wire.ToEngine] = wire.Decoder(wire.ToEngine)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, message: wire.FromEngine) -> None:
        self._socket.sendall(wire.encode(message))

    def receive(self, wait: bool) -> list[wire.ToEngine]:
        messages: list[wire.ToEngine] = []
        while self._poll.poll(None if wait and not messages else 0):
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionError("the server has gone")
            messages += self._decoder.feed(data)
        return messages


def _start(start: wire.Start) -> "Engine":
    # Imported here, so that a broken install is reported like any other failure to start.
    import torch

    from treadle.engine.engine import Engine
    from treadle.engine.model import load_model

    torch.set_num_threads(start.config.threads or choose_threads()[0])
    return Engine(load_model(start.config, Path(os.fsdecode(start.folder))), start.config)


def _run(server: _Server) -> None:
    [start] = [message for message in server.receive(wait=True) if isinstance(message, wire.Start)]
    try:
        engine = _start(start)
    except Exception as error:
        server.send(wire.Failure(describe(error)))
        return
    gc.freeze()  # a full collection of the imported modules would take longer than a step
    server.send(engine.model.limits)
    while True:
        for message in server.receive(wait=not engine.is_busy):
            if isinstance(message, Job):
                engine.add(message)
            elif isinstance(message, Cancel):
                engine.cancel(message.id)
        if updates := engine.step():
            server.send(updates)


if __name__ == "__main__":
    # Ctrl-C and service managers signal the whole group. The server decides when this one ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log_to_stderr()
    with suppress(ConnectionError):
        _run(_Server(int(sys.argv[1])))
