"""Decode speed over HTTP with and without prompt-lookup speculation, on a real model."""

import argparse
import json
import statistics
import time
from contextlib import ExitStack
from pydoc_data.topics import topics

import httpx

from benchmarks.models import REAL_MODELS
from treadle_api.bench.server import running_server, treadle_command

_PASSAGE = " ".join(topics["objects"].split()[8:190])
_CODE = '''def summarize(records):
    """Return the count, total and largest amount for each customer."""
    result = {}
    for record in records:
        name = record["customer"].strip().lower()
        if name not in result:
            result[name] = {"count": 0, "total": 0.0, "largest": 0.0}
        result[name]["count"] += 1
        result[name]["total"] += record["amount"]
        if record["amount"] > result[name]["largest"]:
            result[name]["largest"] = record["amount"]
    return sorted(result.items(), key=lambda item: item[1]["total"], reverse=True)
'''
_TASKS = {
    "repeat a passage": (f"Repeat this text exactly, word for word:\n\n{_PASSAGE}", 0),
    "edit a function": (f"Rename `result` to `totals` in this function:\n\n```\n{_CODE}```", 0),
    "explain, greedy": ("Explain why the sky is blue, and why sunsets are red.", 0),
    "write a story, sampled": ("Write a short story about a lighthouse keeper.", 0.8),
}


def _decode(url: str, prompt: str, temperature: float, seed: int) -> tuple[str, float]:
    """The reply, and its tokens per second after the first."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": temperature,
        "seed": seed,
        "max_tokens": 200,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=600) as response:
        events = [(time.perf_counter(), line) for line in response.raise_for_status().iter_lines()]
    *chunks, last = (json.loads(line[6:]) for _, line in events if line.startswith("data: {"))
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    return text, (last["usage"]["completion_tokens"] - 1) / (events[-1][0] - events[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the servers.")
    parser.add_argument("--model", default=REAL_MODELS["smollm2-360m"])
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    with ExitStack() as stack:
        urls = {}
        for method in ("off", "ngram"):
            command = treadle_command(args.model, [*flags, "--speculative-method", method])
            urls[method] = stack.enter_context(running_server(command)).url
        print("| Task | `off` | `ngram` | Ratio |\n| --- | --- | --- | --- |")
        for task, (prompt, temperature) in _TASKS.items():
            rounds = []
            for seed in range(args.rounds):
                order = sorted(urls, reverse=seed % 2 == 0)
                runs = {name: _decode(urls[name], prompt, temperature, seed) for name in order}
                if runs["off"][0] != runs["ngram"][0]:
                    raise SystemExit(f"error: speculation changed the output of {task!r}")
                rounds.append((runs["off"][1], runs["ngram"][1], runs["ngram"][1] / runs["off"][1]))
            off, on, ratio = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {task} | {off:.1f} | {on:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
