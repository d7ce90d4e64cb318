"""A Ray that is already running, with a Serve config file and with --ray-address."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import openai
import pytest
import yaml

from tests.support.servers import serving, wait_until
from treadle_api.cluster.local_ray import NO_HTTP

LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
LOCAL |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token-for-this-test", **NO_HTTP}
# The last two let Ray's proxy start on a busy machine.
LOCAL |= {"no_proxy": "127.0.0.1", "RAY_worker_niceness": "0"}
LOCAL["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"


@pytest.fixture(scope="module")
def address(folder):
    command = [sys.executable, "-m", "treadle_api.cluster.local_ray"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | LOCAL, text=True, **pipes) as ray:
        yield ray.stdout.readline().strip()


def test_the_command_serves_from_a_cluster_and_leaves_nothing_in_it(address, folder):
    flags = ("--distributed-executor-backend", "ray", "--ray-address", address, "--threads", 1)
    with serving(folder, *flags, env=LOCAL) as server:
        reply = server.post("completions", prompt="a", max_tokens=5, ignore_eos=True).json()
        assert reply["usage"]["completion_tokens"] == 5
    assert server.process.returncode == 0
    script = f"import ray.serve; ray.init({address!r}); assert not ray.serve.status().applications"
    subprocess.run([sys.executable, "-c", script], env=os.environ | LOCAL, check=True)


def test_a_config_file_serves_the_api_and_a_queue_adds_a_replica(address, folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    manual = (Path(__file__).parents[2] / "docs/scaling.md").read_text()
    config = yaml.safe_load(manual.partition("```yaml")[2].partition("```")[0])
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    [application] = config["applications"]
    application["args"] |= {"model": str(folder), "threads": 1, "max-num-seqs": 2, "api-key": "k"}
    quickly = {"upscale_delay_s": 1, "metrics_interval_s": 1, "look_back_period_s": 2}
    application["args"] |= {"data-parallel-size": 1, "max-replicas": 2}
    application["deployments"] = [
        {
            "name": "engine",
            "ray_actor_options": {"num_cpus": 0},
            "autoscaling_config": {
                "min_replicas": 1,
                "max_replicas": 2,
                "target_ongoing_requests": 2,
                **quickly,
            },
        }
    ]
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    url = f"http://127.0.0.1:{port}"

    def get(path):
        assert serve.poll() is None
        with suppress(httpx.TransportError):
            response = httpx.get(url + path, headers={"authorization": "Bearer k"})
            return response.json() if response.is_success else None

    command = [Path(sys.executable).with_name("serve"), "run", "serve.yaml", "--address", address]
    with ExitStack() as stack:
        serve = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=os.environ | LOCAL))
        stack.callback(serve.terminate)
        wait_until(lambda: get("/health"), 300)
        assert httpx.get(f"{url}/v1/models").status_code == 401
        assert httpx.get(url).text.startswith("<!doctype html>")
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0)
        request = {"model": str(folder), "prompt": "a", "extra_body": {"ignore_eos": True}}
        whole = client.completions.create(**request, max_tokens=20, temperature=0).choices[0].text
        chunks = client.completions.create(**request, max_tokens=20, temperature=0, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole
        assert len(get("/status")["engines"]) == 1

        with ExitStack() as crowd:
            for _ in range(6):
                long = client.completions.create(**request, max_tokens=90_000, stream=True)
                crowd.enter_context(long)
            wait_until(lambda: len(get("/status")["engines"]) == 2, 300)
        wait_until(lambda: get("/status")["running"] == 0)
