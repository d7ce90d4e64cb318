"""Times the ops of a compiled step, and measures the limits that they are compared with."""

from dataclasses import dataclass

from torch import Tensor

from treadle.backend import Batch, OpProfile, available_memory
from treadle_cpu_native.compiler import CompiledStep
from treadle_cpu_native.threads import Runtime

# Several times what any CPU's caches hold, in all and for each core.
_LEAST_BYTES, _BYTES_PER_THREAD = 512 << 20, 32 << 20


@dataclass(frozen=True)
class StepProfiler:
    runtime: Runtime

    def run(self, step: CompiledStep, batch: Batch) -> tuple[Tensor, list[OpProfile]]:
        logits, ops = step.run(batch, profiled=True)
        return logits, [
            OpProfile(
                name=name,
                seconds=op.seconds,
                bytes=op.bytes,
                products=op.products,
                fork_joins=op.fork_joins,
                tasks=op.tasks,
            )
            for name, op in zip(step.names, ops, strict=True)
        ]

    def peaks(self) -> tuple[float, float]:
        runtime, setup = self.runtime, self.runtime.setup
        size = min(max(_LEAST_BYTES, _BYTES_PER_THREAD * setup.threads), available_memory() // 2)
        with runtime.working():
            return runtime.peak_bandwidth(size), runtime.peak_integer_rate(setup.device.tier)
