"""Real servers whose engines are slow, fail and die. Starts are slow, so tests share them."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support import faults as triggers
from tests.support.servers import NO_TLS, SERVE, serving, wait_until

STALL_SECONDS = 3
PLAIN = {"max_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 2}
REQUESTS = [
    {**PLAIN, "prompt": "Once upon a time", "frequency_penalty": 1},
    {**PLAIN, "prompt": "Why does ice float? " * 9, "echo": True},
    {**PLAIN, "prompt": "A code: ", "ignore_eos": False, "guided_regex": "([a-z]{4}-){6}"},
]
IN_NEW_GROUP = [
    *(sys.executable, "-c", "import os, sys; os.setpgrp(); os.execv(sys.argv[1], sys.argv[1:])"),
    *SERVE,
]


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return triggers.install(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def faults(switches):
    yield switches
    switches.set("step_seconds", 0)


@pytest.fixture(scope="module")
def server(qwen, switches):
    flags = ["--backend", "faulty", "--threads", 1, "--stall-timeout", STALL_SECONDS]
    with serving(qwen, *flags, "--keep-alive-interval", 0.2, env=switches.environment) as server:
        yield server


def stream(server, body, begun=None):
    """The text and logprobs of a streamed reply, or its error."""
    text, logprobs, url = "", [], f"{server.url}/v1/completions"
    request = {**body, "stream": True}
    with httpx.stream("POST", url, json=request, timeout=300, verify=NO_TLS) as response:
        if response.status_code != 200:
            return json.loads(response.read())["error"]["message"]
        for line in response.iter_lines():
            if line == "data: [DONE]":
                return text, logprobs
            if line.startswith("data: "):
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    return event["error"]["message"]
                [choice] = event["choices"]
                text += choice["text"]
                logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
                if begun is not None:
                    begun.add(id(body))
    raise AssertionError("the stream ended in silence")


def disturbed(server, faults, disturb):
    """What `disturb` returns. It is called in the midst of streams, which it must not change."""
    wanted, begun = [stream(server, body) for body in REQUESTS], set()
    assert [type(reply) for reply in wanted] == [tuple] * len(REQUESTS), wanted
    faults.set("step_seconds", 0.3)
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(stream, server, body, begun) for body in REQUESTS]
        wait_until(lambda: len(begun) == len(REQUESTS))
        result = disturb()
        faults.set("step_seconds", 0)
        assert [reply.result() for reply in replies] == wanted
    return result


def health(server):
    return server.get("/health")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("trigger", [triggers.BUSY, triggers.SLOW], ids=["computing", "waiting"])
def test_reported_failure_a_slow_step_is_not_timed_out(server, faults, trigger):
    """Llama-3-8B on a CPU without AVX-512: one step took over 60 s, and that killed the engine."""
    faults.set("slow_seconds", STALL_SECONDS * (1.5 if trigger == triggers.BUSY else 0.5))
    engine, before = server.engine(), faults.triggered
    body = {**PLAIN, "prompt": [trigger], "stream": True}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(server.post, "completions", **body)
        wait_until(lambda: faults.triggered > before)
        assert health(server).status_code == 200
        lines = reply.result().text.split("\n\n")
    assert any(line.startswith(":") for line in lines)
    assert '"finish_reason":"length"' in lines[-3]
    assert server.engine() == engine


def test_an_exception_or_a_nan_fails_only_its_request(server, faults):
    bodies = [{**PLAIN, "prompt": [1, trigger]} for trigger in (triggers.RAISE, triggers.NAN)]
    with ThreadPoolExecutor() as threads:
        errors = disturbed(server, faults, lambda: threads.map(stream, [server] * 2, bodies))
        raised, spoiled = errors
    assert "an injected fault" in raised
    assert "non-finite" in spoiled


def test_a_request_that_keeps_crashing_the_engine_fails_alone(server, faults):
    before = faults.triggered
    fatal = {**PLAIN, "prompt": [1, triggers.SEGFAULT]}
    assert "signal 11" in disturbed(server, faults, lambda: stream(server, fatal))
    assert faults.triggered == before + 3


def test_a_frozen_engine_is_reported_and_replaced(server, faults):
    def freeze():
        faults.set("freeze", 1)
        return wait_until(lambda: health(server).json().get("error"))

    assert "made no progress" in disturbed(server, faults, freeze)["message"]
    assert "made no progress" in server.log.read_text()
    assert health(server).status_code == 200


def test_no_engine_outlives_a_server_that_is_killed_in_mid_step(server, faults):
    """The last with this server."""
    engine, before = server.engine(), faults.triggered
    with ThreadPoolExecutor() as threads:
        threads.submit(server.post, "completions", prompt=[triggers.DEADLOCK])
        wait_until(lambda: faults.triggered > before)
        server.process.kill()
    try:
        wait_until(lambda: is_gone(engine), 30)
    finally:
        if not is_gone(engine):
            engine.kill()


@pytest.mark.skipif((psutil.cpu_count(logical=False) or 1) < 2, reason="needs two cores")
def test_two_engines_share_the_work_survive_a_kill_and_drain(qwen, faults):
    flags = ["--backend", "faulty", "--data-parallel-size", 2, "--threads", 1]
    with serving(qwen, *flags, command=IN_NEW_GROUP, env=faults.environment) as server:
        first, second = psutil.Process(server.process.pid).children()
        assert set(first.cpu_affinity()).isdisjoint(second.cpu_affinity())
        assert "Engine 1: Backend: faulty" in server.log.read_text()

        def kill_one_then_stop():
            first.kill()
            wait_until(lambda: "Restarting engine" in server.log.read_text())
            assert health(server).status_code == 200
            os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
            second.terminate()  # as a service manager does

        disturbed(server, faults, kill_one_then_stop)
        assert server.process.wait(60) == 0
        assert server.log.read_text().count("Restarting engine") == 1
        assert is_gone(second)
