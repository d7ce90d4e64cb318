"""A replica that starts after the model's files were replaced."""

import json
import shutil

import httpx
import psutil

from tests.support import models
from tests.support.servers import serving, wait_until

RAY = ("--distributed-executor-backend", "ray", "--max-replicas", "1")


def test_it_carries_on_no_reply_and_gets_no_requests(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    body = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "stream": True}
    with serving(model, *RAY) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        living = (p for p in family if p.status() != "zombie")
        [engine] = (p for p in living if "treadle.engine.worker" in p.cmdline())
        url = f"{server.url}/v1/completions"
        with httpx.stream("POST", url, json=body, timeout=300) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            models.edit_json(model / "config.json", rms_norm_eps=0.5)
            engine.parent().kill()
            *_, last, _ = lines
        assert "files are not those" in json.loads(last.removeprefix("data: "))["error"]["message"]
        wait_until(lambda: "files are not those" in httpx.get(f"{server.url}/health").text)
        assert "gets no requests" in server.log.read_text()
        assert "files are not those" in server.post("completions", prompt="a").text
