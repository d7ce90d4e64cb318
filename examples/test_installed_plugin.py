"""The example plugin as its user meets it. check.sh installs it first."""

import json
import subprocess
import sys

from tests.support import models
from tests.support.servers import serving


def treadle(*arguments):
    command = [sys.executable, "-m", "treadle_api", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_doctor_lists_it_and_auto_passes_it_over():
    report = json.loads(treadle("doctor", "--json"))
    [backend] = [entry for entry in report["backends"] if entry["name"] == "grouped_matmul"]
    assert backend["package"] == "treadle-grouped-matmul 0.1.0"
    assert [device["tier"] for device in backend["devices"]] == ["grouped"]
    assert report["auto"]["backend"] == "cpu_native"


def test_the_backend_flag_offers_it():
    assert "grouped_matmul," in treadle("serve", "--help")


def test_it_passes_the_contract_command():
    assert "checks passed" in treadle("contract", "--backend", "grouped_matmul")


def test_it_serves_a_request(tmp_path):
    folder = models.save_model(tmp_path, "qwen2")
    flags = ["--backend", "grouped_matmul", "--backend-option", "tile_rows=64"]
    with serving(folder, *flags) as server:
        reply = server.client().completions.create(
            model=str(folder), prompt="hello", max_tokens=5, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 5
        assert "Backend: grouped_matmul on cpu" in server.log.read_text()
