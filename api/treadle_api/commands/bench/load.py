"""Run a workload against a server, with one thread for each client."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, as_completed

from treadle import TreadleError
from treadle_api.commands.bench.client import Client
from treadle_api.commands.bench.results import Result, Timing, summarize, summarize_stall
from treadle_api.commands.bench.workloads import Workload, random_prompt


def check_context(client: Client, workload: Workload) -> None:
    if client.context is not None and client.context < workload.context:
        raise TreadleError(
            f"workload {workload.name} needs a context of {workload.context} tokens and the server "
            f"has {client.context}: raise its --max-model-len, or choose others with --workloads"
        )


def measure(client: Client, workload: Workload) -> Result:
    finished = threading.Event()
    try:
        if workload.interrupting_tokens:
            return _measure_stall(client, workload, finished)
        requests = [
            _start(client, workload, lambda: not finished.is_set()) for _ in range(workload.clients)
        ]
        return summarize(workload, [request.result() for request in as_completed(requests)])
    except TreadleError as error:
        raise TreadleError(f"workload {workload.name}: {error}") from None
    finally:
        finished.set()


def _measure_stall(client: Client, workload: Workload, finished: threading.Event) -> Result:
    def start_stream() -> Future[Timing]:
        moving = threading.Event()

        def keep_reading() -> bool:
            moving.set()
            return not finished.is_set()

        stream = _start(client, workload, keep_reading)
        stream.add_done_callback(lambda _: moving.set())
        moving.wait()
        if stream.done():
            stream.result()  # A failure should not wait for the long prompt.
        return stream

    streams = [start_stream() for _ in range(workload.clients)]
    interrupter = client.complete(random_prompt(workload.interrupting_tokens), 1)
    finished.set()
    timings = [stream.result() for stream in streams]
    if any(timing.chunks[-1] < interrupter.sent for timing in timings):
        raise TreadleError(f"the server did not keep {workload.clients} streams running at once")
    return summarize_stall(workload, timings, interrupter)


def _start(client: Client, workload: Workload, keep_reading: Callable[[], bool]) -> Future[Timing]:
    request: Future[Timing] = Future()
    prompt = random_prompt(workload.input_tokens)

    def complete() -> None:
        try:
            request.set_result(client.complete(prompt, workload.output_tokens, keep_reading))
        except Exception as error:
            request.set_exception(error)

    # A pool's threads are joined at exit, so Ctrl-C would wait for a silent server.
    threading.Thread(target=complete, daemon=True).start()
    return request
