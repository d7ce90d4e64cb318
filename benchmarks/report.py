"""Write the saved results into the performance page, and draw its chart."""

import argparse
import sys
from itertools import groupby
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.models import FORMATS, MODELS
from benchmarks.records import RESULTS_DIR, load
from benchmarks.tables import results_markdown, settings_markdown
from treadle import TreadleError

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def write_report(results: Path, page: Path) -> None:
    records = [load(path) for path in results.glob("*/*.json")]
    if not records:
        raise TreadleError(f"{results} holds no results: run benchmarks.compare first")
    records.sort(key=lambda r: (r.cpu, FORMATS.index(r.format), MODELS.index(r.model)))
    text = replace_block(page.read_text(), "results", results_markdown(records))
    page.write_text(replace_block(text, "settings", settings_markdown(records)))
    # Each machine's first record is the nearest that it has to the main model in sym_int4.
    firsts = [next(group) for _, group in groupby(records, lambda record: record.cpu)]
    draw_chart(firsts, page.with_suffix(".svg"))


def replace_block(text: str, name: str, content: str) -> str:
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    before, _, rest = text.partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise TreadleError(f"the page needs the lines {start} and {end}")
    return f"{before}{start}\n\n{content}\n\n{end}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS_DIR, metavar="DIR")
    parser.add_argument("--page", type=Path, default=_PAGE, help="the chart is written beside it")
    args = parser.parse_args()
    try:
        write_report(args.results, args.page)
    except (TreadleError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
