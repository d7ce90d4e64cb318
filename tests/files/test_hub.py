"""Downloads, against a small imitation of the hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.weight_files import random_model, save_gguf
from treadle import TreadleError
from treadle.checkpoints.weight_files import gguf_names

# In a process of its own, since huggingface_hub reads the hub's address when it is imported.
FIND = """
import json, sys
from treadle import TreadleError
from treadle.models.finding import find_model
from treadle.config import EngineConfig

def outcome(model, revision=None):
    try:
        folder = find_model(EngineConfig(model=model, revision=revision, download_dir=sys.argv[1]))
        return " ".join(sorted(path.name for path in folder.iterdir()))
    except TreadleError as error:
        return str(error)

print(json.dumps([outcome(*name.split("@")) for name in sys.argv[2:]]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        name, (verb, revision, *file) = parts[1], parts[2:] or ["revision", "main"]
        commits = {
            hashlib.sha1(r.encode()).hexdigest(): r for r in self.server.models.get(name, {})
        }
        revision = commits.get(revision, revision)
        if revision not in commits.values():
            code = "RevisionNotFound" if commits else "RepoNotFound"
            return self.answer(b"", 404, {"X-Error-Code": code})
        files, commit = (
            self.server.models[name][revision],
            hashlib.sha1(revision.encode()).hexdigest(),
        )
        digests = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if verb == "resolve" and name == "gated":
            return self.answer(b"", 403, {"X-Error-Code": "GatedRepo"})
        if verb == "resolve":
            self.server.fetched.add(f"{name}/{file[0]}")
            return self.answer(
                files[file[0]], 200, {"X-Repo-Commit": commit, "ETag": digests[file[0]]}
            )
        tree = [
            {"type": "file", "path": p, "size": len(files[p]), "oid": digests[p]} for p in files
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self.answer(json.dumps(tree if verb == "tree" else info).encode(), 200, {})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, body, status, headers):
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@contextmanager
def serving(models):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.fetched = models, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_only_what_is_needed_is_fetched_and_then_starts_offline(tmp_path):
    config = {"config.json": b'{"model_type": "llama"}', "pytorch_model.bin": b"1"}
    gguf = save_gguf(tmp_path / "a.gguf", random_model("llama"), "llama").read_bytes()
    models = {
        "both": {"main": {**config, "model.safetensors": b"2"}, "old": config},
        "bert": {"main": {**config, "config.json": b'{"model_type": "bert"}'}},
        "gated": {"main": config},
        "gguf": {"main": {"a-Q8_0.gguf": b"3", "a-Q4_K_M.gguf": gguf}},
    }

    def find(*names):
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment = {**kept, **own, "HF_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-c", FIND, tmp_path / "cache", *(f"a/{n}" for n in names)]
        return json.loads(subprocess.check_output(command, env=environment))

    with serving(models) as hub:
        *good, bert, gated, revision, absent = find(
            "both", "both@old", "gguf:q4_k_m", "bert", "gated", "both@new", "absent"
        )
    assert good[:2] == ["config.json model.safetensors", "config.json pytorch_model.bin"]
    assert "tokenizer.json" in good[2]
    assert hub.fetched.isdisjoint({"bert/pytorch_model.bin", "gguf/a-Q8_0.gguf"})
    assert "bert is not supported" in bert
    assert "'a/gated' is gated" in gated
    assert "no revision 'new'" in revision
    assert "neither a folder nor on the hub" in absent

    *cached, absent = find("both", "both@old", "gguf/a-Q4_K_M.gguf", "absent")
    assert cached == good
    assert "Check the name and the network" in absent
    assert (tmp_path / "cache" / "models--a--both").is_dir()


def test_one_gguf_model_is_chosen_among_many():
    parts = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    files = [
        *parts,
        "m-q4_k_m.gguf",
        "m-q4_k_m-00001-of-00002.gguf",
        "m-BF16.gguf",
        "mmproj-F16.gguf",
    ]
    assert gguf_names("a/m", files, None) == ["m-q4_k_m.gguf"]
    assert gguf_names("a/m", files, "q8_0") == parts
    with pytest.raises(TreadleError, match=r"does not name one GGUF file.* /m-BF16\.gguf"):
        gguf_names("a/m:F16", files, "F16")
