"""Starting, stopping, the key, and clients that leave."""

import json
import os
import socket
import subprocess
import sys

import httpx
import openai
import psutil
import pytest

from tests.support import models
from tests.support.servers import SERVE, serving

ENDLESS = {"prompt": "a", "max_tokens": 900_000, "ignore_eos": True, "seed": 0}


def failure_of(*arguments):
    command = [*SERVE, "--port", "0", *map(str, arguments)]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=offline)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


def test_a_wrong_model_is_one_line(tmp_path):
    assert "There is no folder" in failure_of(tmp_path / "absent")
    assert "the hub did not supply it" in failure_of("nobody/nothing")
    assert "config.json is missing" in failure_of(tmp_path)
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "MambaForCausalLM is not supported" in failure_of(tmp_path)


def test_a_busy_port_is_one_line(qwen):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in failure_of(qwen, "--port", port)


def test_a_wrong_flag_is_one_line(qwen):
    assert "Name one model" in failure_of()
    assert "Unknown argument --fast" in failure_of(qwen, "--fast")
    assert "--api-key is empty" in failure_of(qwen, "--api-key", "")
    assert "--device xpu is not available" in failure_of(qwen, "--device", "xpu")


def test_help_lists_the_installed_backends_without_loading_them():
    command = [sys.executable, "-X", "importtime", *SERVE[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "auto|cpu_native|" in result.stdout
    assert "torch" not in result.stderr


def test_the_log_says_what_was_chosen_and_why(real):
    log = real.log.read_text()
    for part in ("Backend: cpu_native on cpu, tier", "highest score", "Threads: ", "Weights: fp32"):
        assert part in log
    assert "KV cache: float32" in log


def test_models_and_health(real):
    [card] = real.client().models.list()
    assert (card.id, card.max_model_len) == ("smol", 8192)
    assert real.client().models.retrieve("smol") == card
    assert httpx.get(f"{real.url}/health").status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_place(tiny, stream):
    """This server runs one request at a time, so the next waits for as long as the first lives."""
    url = f"{tiny.url}/v1/completions"
    if stream:
        with httpx.stream("POST", url, json={**ENDLESS, "stream": True}) as response:
            assert next(response.iter_lines()).startswith("data: ")
    else:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(url, json=ENDLESS, timeout=0.5)
    assert httpx.post(url, json={"prompt": "b"}, timeout=30).status_code == 200
    assert "Traceback" not in tiny.log.read_text()


def test_a_stop_string_frees_its_place(tiny):
    assert (
        tiny.post("completions", **ENDLESS, stop="e").json()["choices"][0]["finish_reason"]
        == "stop"
    )
    assert tiny.post("completions", prompt="b").status_code == 200


def test_the_key_guards_all_but_health_and_sigterm_ends_both_processes(qwen):
    with serving(qwen, "--api-key", "sésame", "--backend", "reference") as server:
        assert httpx.get(f"{server.url}/health").status_code == 200
        assert server.post("completions", prompt="a").status_code == 401
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        key = {"authorization": "Bearer sésame".encode()}
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}, headers=key)
        assert reply.json()["model"] == str(qwen)
        engine = server.engine()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert not psutil.pid_exists(engine.pid)
        assert "sésame" not in server.log.read_text()


def test_a_dead_engine_is_an_error_event_and_a_failed_exit(tmp_path):
    models.save_model(tmp_path, "qwen2", max_position_embeddings=1_000_000)
    with serving(tmp_path) as server:
        stream = server.client().completions.create(
            model=str(tmp_path), prompt="", stream=True, extra_body=ENDLESS
        )
        next(stream)
        server.engine().kill()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert server.process.wait(30) == 1
        assert "engine process was ended by signal 9" in server.log.read_text()


def test_a_client_that_stops_reading_does_not_keep_the_server_from_exiting(qwen):
    flood = {**ENDLESS, "max_tokens": 500, "n": 32, "logprobs": 20}
    with serving(qwen) as server:
        url = f"{server.url}/v1/completions"
        with httpx.stream("POST", url, json={**flood, "stream": True}):
            # By the time this twin has ended, the unread stream has filled every buffer.
            assert server.post("completions", **{**flood, "n": 1}).status_code == 200
            server.process.terminate()
            assert server.process.wait(20) == 0


def test_health_is_503_while_the_model_is_fetched_and_sigterm_does_not_wait_for_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        environment = {**os.environ, **hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        process = subprocess.Popen([*SERVE, "owner/model", "--port", str(port)], env=environment)
        try:
            silent_hub.settimeout(60)
            with silent_hub.accept()[0]:
                response = httpx.get(f"http://127.0.0.1:{port}/health")
                assert response.status_code == 503
                assert response.json()["error"]["code"] == "model_loading"
                process.terminate()
                assert process.wait(20) == 0
        finally:
            process.kill()
