"""A real `treadle serve` process on loopback."""

import contextlib
import os
import re
import shlex
import ssl
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil

SERVE = [sys.executable, "-m", "treadle_api", "serve"]
# For plain HTTP. Without it, each new client reads every root certificate, which takes 40 ms.
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def sdk_client(url, key="none"):
    http = openai.DefaultHttpxClient(verify=NO_TLS)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120, http_client=http
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, key="none"):
        return sdk_client(self.url, key)

    def get(self, path):
        return httpx.get(self.url + path, timeout=120, verify=NO_TLS)

    def post(self, route, **body):
        return httpx.post(f"{self.url}/v1/{route}", json=body, timeout=120, verify=NO_TLS)

    def engine(self):
        [child] = psutil.Process(self.process.pid).children()
        return child


@contextlib.contextmanager
def serving(*arguments, command=SERVE, env=None):
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        # With it, the same tests run against another way of serving.
        extra = shlex.split(os.environ.get("TEST_SERVE_FLAGS", ""))
        command = [*command, *map(str, arguments), *extra, "--port", "0"]
        process = subprocess.Popen(command, stderr=file, env=env and {**os.environ, **env})
        try:
            deadline = time.monotonic() + 300
            while not (ready := re.search(r"Ready: .* at (\S+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield Server(ready[1], process, log)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
