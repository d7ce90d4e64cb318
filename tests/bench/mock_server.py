"""A small OpenAI-compatible server. The model's name picks the way in which it misbehaves.

As a program it stands in for `treadle serve` and llama-server.
"""

import argparse
import json
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PREFILL_SECONDS_PER_TOKEN = 0.0001
STEP_SECONDS = 0.002


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.api_key = None
        self.context = 8192
        # A prefill holds the engine, so it stops every other stream.
        self.engine = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path == "/health":
            self.reply(200, {})
        elif self.allowed("/v1/models"):
            self.reply(200, {"data": [{"id": "mock", "max_model_len": self.server.context}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.allowed("/v1/completions"):
            return
        self.server.requests.append(request)
        if len(request["prompt"]) + request["max_tokens"] > self.server.context:
            self.reply(400, {"error": {"message": "the context\nis too short"}})
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        with suppress(ConnectionError):
            for event in self.events(
                request["model"], len(request["prompt"]), request["max_tokens"]
            ):
                data = f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")

    def events(self, model, prompt_tokens, max_tokens):
        with self.server.engine:
            time.sleep(prompt_tokens * PREFILL_SECONDS_PER_TOKEN)
        count = 1 if model == "stops-early" else max_tokens
        for _ in range(0, count, 2 if model == "speculates" else 1):
            time.sleep(STEP_SECONDS)
            with self.server.engine:
                yield {"choices": [{"text": ""}]}
        if model == "fails":
            yield {"error": {"message": "the engine died"}}
        if model == "finishes-apart":
            yield {"choices": [{"text": "", "finish_reason": "length"}]}
        if model != "breaks-off":
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
            yield {"choices": [], "usage": usage}
            yield "[DONE]"

    def allowed(self, path):
        key = self.server.api_key
        if key and self.headers["Authorization"] != f"Bearer {key}":
            self.reply(401, {"error": {"message": "wrong API key"}})
        elif self.path != path:
            self.reply(404, {"error": "no such path"})
        else:
            return True
        return False

    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--max-model-len", type=int, default=8192)
    parser.add_argument("--pid-file", type=Path)
    parser.add_argument("--version", action="version", version="version: 1")
    args, _ = parser.parse_known_args()
    if args.pid_file:
        args.pid_file.write_text(str(os.getpid()))
    print("system_info: n_threads = 1 / 1 | CPU : LLAMAFILE = 1 |", flush=True)
    server = MockServer(args.port)
    server.context = args.max_model_len
    server.serve_forever()
