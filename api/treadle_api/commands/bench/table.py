"""Results as a table for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from treadle_api.commands.bench.results import Latency, Result

_HEADINGS = (
    "Output\ntok/s",
    "Prefill\ntok/s",
    "Decode\ntok/s",
    "TTFT ms\nmedian",
    "TTFT ms\np99",
    "ITL ms\nmedian",
    "ITL ms\np99",
)


def print_table(model: str, results: Sequence[Result]) -> None:
    caption = "TTFT: time to first token. ITL: inter-token latency."
    table = Table("Workload", title=model, caption=caption, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", overflow="fold")
    for result in results:
        values = (
            result.throughput,
            result.prefill_rate,
            result.decode_rate,
            *_columns(result.time_to_first_token_ms),
            *_columns(result.inter_token_ms),
        )
        table.add_row(result.workload, *("-" if v is None else f"{v:.1f}" for v in values))
    Console(markup=False).print(table)


def _columns(latency: Latency | None) -> tuple[float | None, float | None]:
    return (latency.median, latency.p99) if latency else (None, None)
