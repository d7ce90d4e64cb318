import argparse
import json
import socket
import subprocess
import sys

import psutil
import pytest

from tests.bench import mock_server
from treadle import TreadleError
from treadle_api.commands.bench import command, server
from treadle_api.commands.bench.client import Client

SMALL = ["--input-tokens", "8", "--output-tokens", "4"]


def bench(*arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    command.add_arguments(parser)
    return command.run(*parser.parse_known_args(arguments))


@pytest.fixture
def mock_serve(monkeypatch):
    program = [sys.executable, mock_server.__file__]
    monkeypatch.setattr(server, "treadle_command", lambda model, flags: [*program, model, *flags])


def test_default_workloads(mock, capsys):
    assert bench("--url", mock.url, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["model"] == "mock"
    sizes = [(r["workload"], r["input_tokens"], r["output_tokens"]) for r in report["results"]]
    expected = [("decode", 32, 128), ("prefill", 512, 1), ("batch", 1024, 1024), ("long", 4096, 33)]
    assert sizes == expected
    long = report["results"][-1]
    assert long["time_to_first_token_ms"]["median"] >= 409.6
    assert 1000 < long["prefill_rate"] <= 1 / mock_server.PREFILL_SECONDS_PER_TOKEN


def test_requests_are_as_documented_and_share_no_prefix(mock):
    bench("--url", f"{mock.url}/v1/", "--clients", "3", *SMALL)
    prompts = {tuple(request.pop("prompt")) for request in mock.requests[1:]}
    assert [len(prompt) for prompt in prompts] == [8, 8, 8]
    assert max(map(max, prompts)) < 256
    assert mock.requests[-1] == {
        "model": "mock",
        "max_tokens": 4,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0.8,
        "top_p": 0.95,
        "top_k": 40,
    }


def test_table(mock, capsys):
    bench("--url", mock.url, "--workloads", "prefill", *SMALL)
    rows = {row[0]: row[1:] for row in map(str.split, capsys.readouterr().out.splitlines()) if row}
    assert [cell == "-" for cell in rows["prefill"]] == [0, 0, 1, 0, 0, 1, 1]
    assert float(rows["prefill"][3]) >= 51.2
    assert all(float(cell) > 0 for cell in rows["custom"])


def test_stall_shows_a_prefill_that_blocks_other_streams(mock, capsys):
    bench("--url", mock.url, "--workloads", "stall", "--json")
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["inter_token_ms"]["p99"] > 350
    assert [len(request["prompt"]) for request in mock.requests[1:]] == [32, 32, 32, 32, 4096]


@pytest.mark.parametrize(
    ("model", "chunks"), [("mock", 6), ("speculates", 3), ("finishes-apart", 6)]
)
def test_only_chunks_with_tokens_are_timed(mock, model, chunks):
    assert len(Client(mock.url, model=model).complete([1], 6).chunks) == chunks


def test_api_key(mock):
    mock.api_key = "secret"
    with pytest.raises(TreadleError, match="HTTP 401 from GET /v1/models: wrong API key"):
        bench("--url", mock.url)
    assert bench("--url", mock.url, "--api-key", "secret", *SMALL) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "fails"], "the stream failed: the engine died"),
        (["--model", "stops-early"], "16 tokens in and 4 out, but the server counted 16 and 1"),
        (["--model", "breaks-off"], "ended without its usage"),
        (["--workloads", "long"], "long needs a context of 4129 tokens and the server has 2048"),
        (["--workloads", "stall", "--model", "x"], "stall: HTTP 400 .* the context is too short"),
        (["--workloads", "fast"], "unknown workload 'fast'"),
        (["--threads", "2"], "cannot take --threads"),
        (["some-model"], "either a MODEL to serve or the --url"),
    ],
)
def test_errors(mock, arguments, message):
    mock.context = 2048
    with pytest.raises(TreadleError, match=message):
        bench("--url", mock.url, *SMALL, *arguments)


def test_connection_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(TreadleError, match="failed: Connection refused"):
            bench("--url", f"http://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://", "http://127.0.0.1:port"])
def test_malformed_url(url):
    with pytest.raises(TreadleError, match="is not a URL"):
        bench("--url", url)


@pytest.mark.usefixtures("mock_serve")
def test_own_server_gets_the_flags_and_is_stopped(tmp_path):
    pid_file = tmp_path / "pid"
    assert bench("tiny", "--pid-file", str(pid_file), *SMALL) == 0
    assert not psutil.pid_exists(int(pid_file.read_text()))
    with pytest.raises(TreadleError, match="the server has 99"):
        bench("tiny", "--pid-file", str(pid_file), "--max-model-len", "99")
    assert not psutil.pid_exists(int(pid_file.read_text()))


@pytest.mark.usefixtures("mock_serve")
def test_server_flags_before_the_model():
    with pytest.raises(TreadleError, match=r"code 2: .*MODEL was read as '2'; it must come before"):
        bench("--threads", "2", "tiny")


def test_importing_the_command_is_light():
    script = "import sys, treadle_api.commands.bench.command; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"torch", "httpx", "rich", "psutil"}
