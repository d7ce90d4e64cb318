"""One module for each engine that is compared. Each yields a `Runner` while the engine is up."""

from collections.abc import Callable, Iterator

from benchmarks.records import Measurement
from treadle_api.commands.bench.workloads import Workload

# One measurement for each of the engine's settings that may be its best for the workload.
Runner = Callable[[Workload], Iterator[Measurement]]
