"""Runs in OpenVINO's environment: reads a batch of prompts a line, and answers with token times."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def generate(pipeline: Any, request: dict[str, Any]) -> list[dict[str, Any]]:
    count = request["output_tokens"]
    config = genai.GenerationConfig(
        max_new_tokens=count, ignore_eos=True, do_sample=True, **request["sampling"]
    )
    sent = time.perf_counter()
    handles = [
        pipeline.add_request(number, openvino.Tensor(np.array([prompt], np.int64)), config)
        for number, prompt in enumerate(request["prompts"])
    ]
    arrivals: list[list[float]] = [[] for _ in handles]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter()
        for handle, times in zip(handles, arrivals, strict=True):
            while handle.can_read():
                for output in handle.read().values():
                    times += [now] * len(output.generated_ids)
    if any(len(times) != count for times in arrivals):
        sys.exit(f"asked for {count} tokens each, and got {[len(times) for times in arrivals]}")
    return [{"sent": sent, "chunks": times} for times in arrivals]


def main() -> None:
    model, settings = sys.argv[1], json.loads(sys.argv[2])
    scheduler = genai.SchedulerConfig()
    for name, value in settings["scheduler"].items():
        setattr(scheduler, name, value)
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", settings["properties"])
    for line in sys.stdin:
        timings = generate(pipeline, json.loads(line))
        print(json.dumps({"version": genai.__version__, "timings": timings}), flush=True)


if __name__ == "__main__":
    main()
