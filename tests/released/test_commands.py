"""The released commands, flags and variables. No test here depends on an error's wording."""

import json
import socket
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from tests.released import surface

FLAGS = surface.recorded("commands")
ONLY_KNOWN = FLAGS.pop("serve flags that are only known")
FORWARDING = ("bench", "chat")  # these pass on the flags that they do not know
REQUIRED = {
    "serve": ["M"],
    "quantize": ["M", "--load-in-low-bit=auto", "--output=D"],
    "eval": ["M", "--text=F"],
    "contract": ["--backend=B"],
    "doctor": [],
}
# `serve` sets up logging, so it gets a process of its own. One serves for all the cases.
RUN_EACH = """
import contextlib, io, json, os, sys
from importlib.metadata import entry_points

main, errors = entry_points(group="console_scripts")["treadle"].load(), []
for arguments, variables in json.load(sys.stdin):
    os.environ.update(variables)
    with contextlib.redirect_stderr(io.StringIO()) as log, contextlib.suppress(SystemExit):
        main(arguments)
    errors.append(log.getvalue().splitlines()[-1])
    for name in variables:
        del os.environ[name]
print(json.dumps(errors))
"""


@pytest.fixture
def treadle(capsys):
    main = entry_points(group="console_scripts")["treadle"].load()

    def run(*arguments):
        try:
            status = main(list(arguments))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def every_flag(command):
    return [word for flag, values in FLAGS[command].items() for word in (flag, *values[:1])]


def test_version(treadle):
    status, output, _ = treadle("--version")
    assert (status, output.split()[0]) == (0, "treadle")


@pytest.mark.parametrize("command", REQUIRED)
def test_every_flag_is_known(treadle, command):
    """With all of them given, the one complaint is still about the flag that never was."""
    status, _, error = outcome = treadle(command, *REQUIRED[command], "--never-a-flag")
    assert status != 0
    assert "--never-a-flag" in error
    assert treadle(command, *REQUIRED[command], *every_flag(command), "--never-a-flag") == outcome


@pytest.mark.parametrize("command", FORWARDING)
def test_every_flag_is_in_the_help(treadle, command):
    status, output, _ = treadle(command, "M", *every_flag(command), "--help")
    assert status == 0
    assert FLAGS[command].keys() <= set(output.replace(",", " ").split())


def test_serve_accepts_every_value_and_reads_its_variables(tmp_path):
    """The port is opened once all else is accepted, so with good flags the error is about that."""
    flags = {flag: values for flag, values in FLAGS["serve"].items() if flag not in ONLY_KNOWN}
    # These two may clash with others, so they go alone.
    good = [[flag, value] for flag in ("--quantization", "-q") for value in flags.pop(flag)]
    for turn in range(max(map(len, flags.values()))):
        pairs = ((flag, *values[turn : turn + 1]) for flag, values in flags.items())
        good.append([word for pair in pairs if pair[1:] or not flags[pair[0]] for word in pair])
    (config := tmp_path / "serve.yaml").write_text("max-model-len: 64\nenforce_eager: true\n")
    good += [["--config", str(config)], ["--max_model_len=64"], ["--api-key", "a", "b"]]
    good += [["--distributed-executor-backend", kind] for kind in ("ray", "uni")]
    bad_variables = [
        *({name: ""} for name in ("TREADLE_API_KEY", "VLLM_API_KEY")),
        *({name: "?"} for name in ("VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_OMP_THREADS_BIND")),
    ]
    bad = [(["--dtype=never"], {}), (["--log-level=never"], {}), *(([], v) for v in bad_variables)]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, model = f"--port={taken.getsockname()[1]}", str(tmp_path / "missing")
        cases = [([], {}), *bad, *((words, {}) for words in good)]
        lines = json.dumps([(["serve", model, *words, port], v) for words, v in cases])
        command = [sys.executable, "-c", RUN_EACH]
        output = subprocess.check_output(command, input=lines, text=True, timeout=300)
    busy_port, *errors = json.loads(output)
    assert busy_port not in errors[: len(bad)]
    assert set(errors[len(bad) :]) == {busy_port}
