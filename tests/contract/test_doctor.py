"""`treadle doctor`."""

import json
import subprocess
import sys

from tests.contract import broken_plugins as broken
from tests.support.backends import tiers
from treadle import __version__
from treadle.resources import choose_threads
from treadle_api.cli import main
from treadle_cpu_native import _native


def test_the_json_has_the_machine_every_device_and_the_choice(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["treadle"] == __version__
    assert ("avx2" in report["cpu"]["features"]) == ("avx2" in _native.cpu_features())
    assert report["limits"]["threads"] == choose_threads()[0]
    assert 0 < report["limits"]["memory_available"] <= report["limits"]["memory_total"]
    [native] = [backend for backend in report["backends"] if backend["name"] == "cpu_native"]
    listed = [entry["tier"] for entry in native["devices"] + native["unavailable"]]
    assert sorted(listed) == sorted(name for name, _ in _native.tiers())
    assert (report["auto"]["backend"], report["auto"]["tier"]) == ("cpu_native", tiers()[0])


def test_a_plugin_that_cannot_be_imported_has_a_reason_and_a_remedy(tmp_path, monkeypatch, capsys):
    broken.add_entry_point(tmp_path, "a_missing_module")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor"]) == 0
    assert (
        "Backend suspect (suspect 1)\n"
        "  broken: ModuleNotFoundError: No module named 'a_missing_module'. Install a version"
    ) in capsys.readouterr().out


def test_a_plugin_that_fails_its_self_test_is_not_shown_as_the_choice(install, capsys):
    install(broken.WrongScale)
    assert main(["doctor"]) == 0
    *lines, warning, choice = capsys.readouterr().out.splitlines()
    assert any("tier own: score 999" in line for line in lines)
    assert "self-test of matmul" in warning
    assert choice.startswith("auto chooses cpu_native on cpu")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "treadle_api", "contract", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert "--backend-option" in done.stdout
    assert " torch\n" not in done.stderr
