"""Two one-core engines against one, locally and on Ray, and what routing by prefix is worth."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import httpx

from benchmarks.cache import add_work_dir_argument
from benchmarks.checkpoints import checkpoint
from benchmarks.machine import cpu_name
from benchmarks.models import MAIN_MODEL, MODELS
from treadle.workers.routing import POLICIES
from treadle_api.commands.bench.client import Client
from treadle_api.commands.bench.command import positive
from treadle_api.commands.bench.load import measure
from treadle_api.commands.bench.server import Server, running_server, treadle_command
from treadle_api.commands.bench.workloads import Workload

_CROWD = Workload("crowd", clients=32, input_tokens=64, output_tokens=64)
_WARM_UP = Workload("warm-up", clients=4, input_tokens=16, output_tokens=4)
_CHATS, _TURNS, _REPLY_TOKENS, _MESSAGE_WORDS = 12, 4, 16, 48
_WORDS = ("wheel", "foot", "rod", "belt", "crank", "loom", "lathe", "stone", "plate", "lever")


def _server(model: Path, *flags: str) -> AbstractContextManager[Server]:
    usual = ("--load-in-low-bit", "sym_int4", "--threads", "1", "--speculative-method", "off")
    return running_server(treadle_command(str(model), [*usual, "--device", "cpu", *flags]))


def _compare(one: Server, two: Server, rounds: int) -> tuple[float, float]:
    clients = Client(one.url), Client(two.url)
    for client in clients:
        measure(client, _WARM_UP)
    rates = [[measure(client, _CROWD).throughput for client in clients] for _ in range(rounds)]
    alone, together = map(statistics.median, zip(*rates, strict=True))
    return alone, together


def _hit_rate(server: Server) -> float:
    """The share of prompt tokens that came from a cache, as the replies' usage gives it."""

    def chat(seed: int) -> tuple[int, int]:
        chance, messages, cached, total = random.Random(seed), [], 0, 0
        for _ in range(_TURNS):
            time.sleep(chance.random())  # or the chats would come back in the order that they left
            words = chance.choices(_WORDS, k=_MESSAGE_WORDS)
            messages.append({"role": "user", "content": " ".join(words)})
            body = {"messages": messages, "max_tokens": _REPLY_TOKENS, "temperature": 0}
            url = f"{server.url}/v1/chat/completions"
            reply = httpx.post(url, json=body, timeout=3600).raise_for_status().json()
            text = reply["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": text})
            cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            total += reply["usage"]["prompt_tokens"]
        return cached, total

    with ThreadPoolExecutor(_CHATS) as pool:
        cached, total = map(sum, zip(*pool.map(chat, range(_CHATS)), strict=True))
    return float(cached / total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=MAIN_MODEL)
    parser.add_argument("--chat-model", choices=MODELS, default="smollm2-135m")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--executors", nargs="+", choices=("mp", "ray"), default=("mp", "ray"))
    add_work_dir_argument(parser)
    args = parser.parse_args()
    model, chat_model = (checkpoint(name, args.work_dir) for name in (args.model, args.chat_model))

    print(f"{cpu_name()}, {args.model}, median of {args.rounds}\n")
    print("| Executor | One engine | Two engines | Ratio | Hits by prefix | Hits by round-robin |")
    print("| --- " * 6 + "|", flush=True)
    for executor in args.executors:
        two_engines = ("--data-parallel-size", "2", "--distributed-executor-backend", executor)
        with _server(model) as one, _server(model, *two_engines) as two:
            alone, together = _compare(one, two, args.rounds)
        cells = [executor, f"{alone:.1f}", f"{together:.1f}", f"{together / alone:.2f}"]
        for policy in POLICIES:
            with _server(chat_model, *two_engines, "--data-parallel-routing", policy) as server:
                cells.append(f"{_hit_rate(server):.0%}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
