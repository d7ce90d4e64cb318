"""The result files: one for each CPU, model and format."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benchmarks.models import Footprint
from treadle_api.commands.bench.results import Result

TREADLE, LLAMA, OPENVINO = ENGINES = ["treadle", "llama-server", "openvino"]
TREADLE_OPENVINO = "treadle-openvino"  # measured only on request, and only against OPENVINO
ALL_ENGINES = [*ENGINES, TREADLE_OPENVINO]
RESULTS_DIR = Path(__file__).with_name("results")


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    macs_per_second: float
    instructions: str


@dataclass(frozen=True)
class Measurement:
    engine: str
    version: str
    flags: str
    result: Result
    run: str = ""
    peak_memory_bytes: int | None = None  # in the server's life so far, loading included
    # Treadle only.
    idle_cores: float | None = None
    limits: Limits | None = None


@dataclass
class Record:
    model: str
    format: str
    cpu: str
    threads: int
    footprint: Footprint
    measurements: list[Measurement] = field(default_factory=list)
    empty_server_bytes: int | None = None  # Treadle's peak memory with next to no weights

    def add(self, new: Measurement) -> None:
        """Replaces what earlier runs measured for this engine and workload, and keeps the rest."""
        superseded = [old for old in self.of(new.engine, new.result.workload) if old.run != new.run]
        self.measurements = [old for old in self.measurements if old not in superseded] + [new]

    def of(self, engine: str, workload: str) -> list[Measurement]:
        return [m for m in self.measurements if (m.engine, m.result.workload) == (engine, workload)]

    def path(self, directory: Path) -> Path:
        machine = "-".join(re.findall(r"[a-z0-9]+", self.cpu.lower()))
        return directory / machine / f"{self.model}-{self.format}.json"

    def resume(self, directory: Path) -> None:
        """Start from the saved measurements, if they are of this thread count."""
        if self.path(directory).exists():
            saved = load(self.path(directory))
            if saved.threads == self.threads:
                self.measurements = saved.measurements
                self.empty_server_bytes = saved.empty_server_bytes

    def save(self, directory: Path) -> None:
        self.path(directory).parent.mkdir(parents=True, exist_ok=True)
        partial = self.path(directory).with_suffix(".partial")
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
        partial.replace(self.path(directory))


def load(path: Path) -> Record:
    return msgspec.json.decode(path.read_bytes(), type=Record)
