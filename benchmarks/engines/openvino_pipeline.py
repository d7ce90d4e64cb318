"""OpenVINO GenAI's continuous-batching pipeline. It has no server, so it pays nothing for HTTP."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.engines import Runner
from benchmarks.records import OPENVINO, Measurement
from treadle import TreadleError
from treadle_api.commands.bench.results import Timing, summarize
from treadle_api.commands.bench.workloads import SAMPLING, WARM_UP, Workload, random_prompt

_WORKER = Path(__file__).with_name("openvino_worker.py")
# The cache, in GB, is made in advance so that no workload pays for growing it.
_SCHEDULER = {"cache_size": 1, "max_num_batched_tokens": 256, "enable_prefix_caching": False}


@contextmanager
def openvino_runner(python: Path, model: Path, threads: int) -> Iterator[Runner]:
    properties = {"INFERENCE_NUM_THREADS": threads}
    settings = json.dumps({"scheduler": _SCHEDULER, "properties": properties})
    flags = " ".join(f"{name}={value}" for name, value in (properties | _SCHEDULER).items())
    command = [str(python), str(_WORKER), str(model), settings]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:

        def measure(workload: Workload) -> Measurement:
            assert worker.stdin is not None
            assert worker.stdout is not None
            request = {
                "prompts": [random_prompt(workload.input_tokens) for _ in range(workload.clients)],
                "output_tokens": workload.output_tokens,
                "sampling": SAMPLING,
            }
            worker.stdin.write(json.dumps(request).encode() + b"\n")
            worker.stdin.flush()
            if not (line := worker.stdout.readline()):
                raise TreadleError(f"OpenVINO exited with code {worker.wait()}")
            reply = json.loads(line)
            result = summarize(workload, [Timing(**timing) for timing in reply["timings"]])
            return Measurement(OPENVINO, reply["version"], flags, result)

        def run(workload: Workload) -> Iterator[Measurement]:
            yield measure(workload)

        try:
            measure(WARM_UP)
            yield run
        finally:
            worker.kill()
