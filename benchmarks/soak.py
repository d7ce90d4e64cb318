"""A soak test: many clients, a small cache, disconnects, bad requests and engine kills.

Every valid reply must equal, in text and logprobs, what another server gave it alone.
"""

import argparse
import asyncio
import random
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cache import add_work_dir_argument, cached
from benchmarks.machine import cpu_name
from benchmarks.models import REAL_MODELS
from benchmarks.soak_requests import (
    BAD_REQUESTS,
    CONTEXT,
    Answer,
    NoAnswerError,
    Request,
    ask,
    valid_requests,
)
from treadle_api.commands.bench.command import positive
from treadle_api.commands.bench.server import Server, running_server, treadle_command

_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "tie_word_embeddings": False,
}
_FLAGS = ("--max-model-len", str(CONTEXT), "--threads", "1", "--disable-log-requests")
_UNDISTURBED = ("--no-enable-prefix-caching", "--speculative-method", "off")
_SMALL_CACHE = ("--kv-cache-memory", "2MiB")  # 4,096 tokens
_DISTINCT_REQUESTS = 400
_TIMEOUT_SECONDS = 600
_MOST_GROWTH_MB = 25


class Soak:
    """Runs in rounds. A new engine would hide a leak, so each round ends idle and is checked."""

    def __init__(self, server: Server, expected: list[tuple[Request, Answer]], seed: int) -> None:
        self._server = server
        self._expected = expected
        self._rng = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory: list[list[float]] = []  # the server's and the engine's MB after each round
        self.metrics: dict[str, float] = {}

    async def run(self, requests: int, clients: int, kills: int) -> None:
        rounds = kills or 10
        async with AsyncExitStack() as stack:
            monitor, *crowd = [
                await stack.enter_async_context(_client(self._server)) for _ in range(clients + 1)
            ]
            for number in range(rounds):
                size = len(range(number, requests, rounds))
                kill_at = size // 2 if kills else None
                turns = iter(range(size))
                await asyncio.gather(*(self._work(client, turns, kill_at) for client in crowd))
                await self._check_idle(monitor)
                print(f"round {number + 1}: {len(self.faults)} faults", file=sys.stderr)
            families = text_string_to_metric_families((await monitor.get("/metrics")).text)
            self.metrics = {s.name: s.value for family in families for s in family.samples}

    async def _work(
        self, client: httpx.AsyncClient, turns: Iterator[int], kill_at: int | None
    ) -> None:
        actions = (self._send_valid, self._leave, self._send_bad)
        for turn in turns:
            if turn == kill_at:
                self._server.processes()[1].kill()
            try:
                await self._rng.choices(actions, (8, 1, 1))[0](client)
            except (NoAnswerError, httpx.HTTPError) as error:
                self._fault("lost", repr(error))

    async def _send_valid(self, client: httpx.AsyncClient) -> None:
        request, expected = self._rng.choice(self._expected)
        self.counts["valid"] += 1
        if await ask(client, request) != expected:
            self._fault("altered", str(request.body))

    async def _leave(self, client: httpx.AsyncClient) -> None:
        path, body = self._rng.choice(self._expected)[0]
        self.counts["abandoned"] += 1
        body = {**body, "max_tokens": CONTEXT // 4}
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(None if body["stream"] else self._rng.expovariate(1)),
                client.stream("POST", path, json=body) as response,
            ):
                lines = response.aiter_lines()
                for _ in range(self._rng.choice((0, 1, 20))):
                    await anext(lines, None)

    async def _send_bad(self, client: httpx.AsyncClient) -> None:
        path, content, status = self._rng.choice(BAD_REQUESTS)
        self.counts["bad"] += 1
        response = await client.post(path, content=content)
        if response.status_code != status:
            self._fault("misjudged", f"{content[:60]!r} got {response.status_code}")

    async def _check_idle(self, client: httpx.AsyncClient) -> None:
        deadline = time.monotonic() + 120
        while True:
            is_healthy = (await client.get("/health")).is_success
            status = (await client.get("/status")).json()
            if is_healthy and not (status["running"] or status["waiting"] or status["cache_used"]):
                break
            if time.monotonic() > deadline:
                self._fault("leaked", str(status))
                break
            await asyncio.sleep(0.1)
        self.memory.append([p.memory_info().rss / 1e6 for p in self._server.processes()[:2]])

    def _fault(self, kind: str, detail: str) -> None:
        self.counts[kind] += 1
        self.faults.append(f"{kind}: {detail[:400]}")


def _client(server: Server) -> httpx.AsyncClient:
    # Without TLS there is nothing to verify, and loading the certificates is slow.
    return httpx.AsyncClient(
        base_url=server.url, timeout=_TIMEOUT_SECONDS, trust_env=False, verify=False
    )


async def _answer_alone(server: Server, requests: list[Request]) -> list[tuple[Request, Answer]]:
    async with _client(server) as client:
        return [(request, await ask(client, request)) for request in requests]


def _make_model(folder: Path) -> None:
    from benchmarks.checkpoints import write_random_weights  # slow to import

    folder.mkdir()
    write_random_weights(_SHAPE, folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(REAL_MODELS["smollm2-360m"], file), folder / file)


def _judge(soak: Soak, kills: int, log: str) -> None:
    if (restarts := soak.metrics["treadle:engine_restarts_total"]) != kills:
        soak.faults.append(f"the engine was killed {kills} times and restarted {restarts:.0f}")
    for name, first, last in zip(
        ("server", "engine"), soak.memory[0], soak.memory[-1], strict=True
    ):
        if last - first > _MOST_GROWTH_MB:
            soak.faults.append(f"the {name} grew from {first:.0f} to {last:.0f} MB")
    if "Traceback" in log:
        soak.faults.append(f"the log has a traceback: {log[log.index('Traceback') :][:2000]}")


def _table(soak: Soak, args: argparse.Namespace, seconds: float) -> str:
    counts, metrics, rounds = soak.counts, soak.metrics, len(soak.memory)
    (server_first, engine_first), (server_last, engine_last) = soak.memory[0], soak.memory[-1]
    rows = {
        "Machine": cpu_name(),
        "Requests": f"{args.requests:,} from {args.clients} clients in {seconds:.0f} s: "
        f"{counts['valid']:,} valid, {counts['abandoned']:,} abandoned, {counts['bad']:,} bad",
        "Engine kills": args.kills,
        "Pre-emptions": f"{metrics['vllm:num_preemptions_total']:,.0f}",
        "Requests lost": counts["lost"],
        "Replies altered": counts["altered"],
        "Rounds after which every block was free": f"{rounds - counts['leaked']} of {rounds}",
        "Server's memory, first and last round": f"{server_first:.0f} and {server_last:.0f} MB",
        "Engine's memory, first and last round": f"{engine_first:.0f} and {engine_last:.0f} MB",
    }
    return "\n".join(
        ["| | Result |", "| --- | --- |", *(f"| {k} | {v} |" for k, v in rows.items())]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_dir_argument(parser)
    parser.add_argument("--requests", type=positive, default=5000, help="default: %(default)s")
    parser.add_argument("--clients", type=positive, default=128, help="default: %(default)s")
    parser.add_argument("--kills", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if not 0 <= args.kills <= args.requests:
        parser.error("--kills must be from 0 to --requests")

    model = str(cached(args.work_dir / "models" / "soak", _make_model))
    requests = valid_requests(min(args.requests, _DISTINCT_REQUESTS), random.Random(args.seed))
    with running_server(treadle_command(model, [*_FLAGS, *_UNDISTURBED])) as server:
        expected = asyncio.run(_answer_alone(server, requests))
    with running_server(treadle_command(model, [*_FLAGS, *_SMALL_CACHE])) as server:
        soak, start = Soak(server, expected, args.seed), time.monotonic()
        try:
            asyncio.run(soak.run(args.requests, args.clients, args.kills))
        finally:
            log = server.log.read_text(errors="replace")
            (args.work_dir / "soak.log").write_text(log)
        print(_table(soak, args, time.monotonic() - start))
    _judge(soak, args.kills, log)
    print(*soak.faults[:20], f"{len(soak.faults)} faults", sep="\n", file=sys.stderr)
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main())
