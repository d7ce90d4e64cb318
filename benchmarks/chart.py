"""The performance page's chart: a panel for each record."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.records import ENGINES, LLAMA, OPENVINO, TREADLE, Record
from benchmarks.tables import ENGINE_TITLES
from benchmarks.targets import measured_targets

_COLORS = {TREADLE: "#0b6bcb", LLAMA: "#8a8f98", OPENVINO: "#e0a030"}
_BAR_HEIGHT = 0.27


def draw_chart(records: Sequence[Record], path: Path) -> None:
    figure = Figure(figsize=(8, 0.8 + 2.9 * len(records)), layout="constrained")
    panels = figure.subplots(len(records), sharex=True, squeeze=False)[:, 0]
    for panel, record in zip(panels, records, strict=True):
        _draw_panel(panel, record)
    panels[-1].set_xlabel("Times llama-server's rate. Labels give tokens per second.")
    legend = [Patch(color=_COLORS[engine], label=ENGINE_TITLES[engine]) for engine in ENGINES]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    # Fixed ids and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "treadle", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(panel: Axes, record: Record) -> None:
    targets = measured_targets(record)
    for row, target in enumerate(targets):
        baseline = target.best_rate(record, LLAMA)
        for place, engine in enumerate(ENGINES, -1):
            rate = target.best_rate(record, engine)
            if rate and baseline:
                ratio = rate / baseline
                bar = panel.barh(row + place * _BAR_HEIGHT, ratio, _BAR_HEIGHT, fc=_COLORS[engine])
                label = f"{rate:.1f} ({ratio:.2f}x)" if engine == TREADLE else f"{rate:.1f}"
                panel.bar_label(bar, [label], padding=3, fontsize=8)
    title = f"{record.model}, {record.format}\n{record.cpu}, {record.threads} threads"
    panel.set_title(title, loc="left", fontsize=10)
    panel.set_yticks(range(len(targets)), [target.label for target in targets])
    panel.set_ylim(len(targets) - 0.5, -0.5)
    panel.margins(x=0.18)
    panel.spines[["top", "right"]].set_visible(False)
