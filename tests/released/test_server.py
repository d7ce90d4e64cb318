"""The released routes, metrics and variables, on a server that runs the frozen plugin."""

import os

import httpx
import psutil
import pytest

from tests.released import surface, third_party
from tests.support.servers import serving

MODEL = "llama-sym_int4"
SAVED = surface.recorded("logprobs")[MODEL]
CPU, CACHE_GIB = min(os.sched_getaffinity(0)), 2**-10
ROUTES = [
    *(("GET", path, None) for path in ("/", "/static/chat.js", "/version", "/v1/models")),
    *(("GET", path, None) for path in ("/live", "/health", "/ping", "/status", "/metrics")),
    ("GET", "/v1/models/org/tiny", None),
    ("POST", "/ping", None),
    ("POST", "/tokenize", {"prompt": "a"}),
    ("POST", "/detokenize", {"tokens": [1]}),
    ("POST", "/v1/completions", {"prompt": "a", "max_tokens": 2}),
    ("POST", "/v1/chat/completions", {"messages": SAVED["messages"], "max_tokens": 2}),
    ("POST", "/v1/responses", {"input": "a", "max_output_tokens": 16}),
]
HOOKS = {"probe", "open", "weight_loader", "matmul", "cache_ops", "attention", "compile", "sampler"}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("plugin") / "trace"


@pytest.fixture(scope="module")
def server(trace):
    variables = {
        **third_party.environment(trace.parent),
        "TREADLE_API_KEY": "key",
        "VLLM_CPU_KVCACHE_SPACE": str(CACHE_GIB),
        "VLLM_CPU_OMP_THREADS_BIND": str(CPU),
    }
    flags = ["--backend", third_party.NAME, f"--backend-option=trace={trace}", "--dtype=float32"]
    model = surface.HERE / "models" / MODEL
    with serving(model, "--served-model-name=org/tiny", *flags, env=variables) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    headers = {"authorization": "Bearer key"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120) as client:
        yield client


@pytest.mark.parametrize(("method", "path", "body"), ROUTES)
def test_routes(client, method, path, body):
    response = client.request(method, path, json=body and {"model": "org/tiny", **body})
    assert response.status_code == 200, response.text


def test_metrics_and_status(client):
    assert surface.breaks(surface.recorded("server"), surface.describe_server(client)) == []


def test_the_variables_set_the_key_the_cpus_and_the_cache(server, client):
    assert httpx.get(f"{server.url}/v1/models").status_code == 401
    assert psutil.Process(server.process.pid).cpu_affinity() == [CPU]
    # 2 layers of keys and values, for 8 tokens with one head of 16 floats.
    blocks = int(CACHE_GIB * 2**30) // (2 * 2 * 8 * 16 * 4)
    assert f'num_gpu_blocks="{blocks}"' in client.get("/metrics").text


def test_the_plugin_serves_the_released_logprobs_through_every_hook(client, trace):
    steps = trace.read_text().split().count("step")
    body = {"prompt": SAVED["tokens"], "echo": True, "logprobs": 0, "max_tokens": 1}
    [choice] = client.post("/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["token_logprobs"][1:-1] == pytest.approx(SAVED["logprobs"], abs=1e-4)
    assert client.get("/status").json()["backend"] == third_party.NAME
    events = trace.read_text().split()
    assert set(events) == {*HOOKS, "step"}
    assert events.count("step") > steps
