"""The tables of docs/quantization.md."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.report import replace_block
from treadle.config import FORMATS, format_size

CALIBRATED = {"rot_calibrated": "rot_int4", "calibrated": "sym_int4"}  # the rows' formats
ROWS = {row: f"`{format}`, calibrated" for row, format in CALIBRATED.items()}
ROWS |= {format: f"`{format}`" for format in FORMATS}
COMPARISONS = {
    "kv_bfloat16": "`fp32` weights, `--kv-cache-dtype bfloat16`",
    "kv_int16": "`fp32` weights, `--kv-cache-dtype int16`",
    "kv_int8": "`fp32` weights, `--kv-cache-dtype int8`",
    "kv_rot_int8": "`fp32` weights, `--kv-cache-dtype rot_int8`",
    "Q8_0": "GGUF's Q8_0, dequantized, in transformers",
    "Q4_0": "GGUF's Q4_0, dequantized, in transformers",
}
_QUALITY = "Perplexity | Mean KL | Same top token"

_Rows = Mapping[str, Mapping[str, Any]]


def write_tables(results: Mapping[str, _Rows], page: Path) -> None:
    quality, speed = results.get("quality", {}), results.get("speed", {})
    text = replace_block(page.read_text(), "formats", "\n".join(_formats(quality, speed)))
    page.write_text(replace_block(text, "comparisons", "\n".join(_comparisons(quality))))


def _formats(quality: _Rows, speed: _Rows) -> Iterator[str]:
    yield f"| Format | Weights | {_QUALITY} | Decode | Prefill |"
    yield "| --- " * 7 + "|"
    for row in (row for row in ROWS if row in quality):
        rates = (
            f"{speed[row][name]:.1f}" if row in speed else "" for name in ("decode", "prefill")
        )
        cells = ROWS[row], format_size(quality[row]["bytes"]), _scores(quality[row]), *rates
        yield f"| {' | '.join(cells)} |"
    machines = " and ".join(sorted({figures["machine"] for figures in speed.values()}))
    yield f"\nSpeeds are from {machines}." if machines else "\nSpeeds have not been measured."


def _comparisons(quality: _Rows) -> Iterator[str]:
    yield f"| Setting | {_QUALITY} |"
    yield "| --- " * 4 + "|"
    for row in (row for row in COMPARISONS if row in quality):
        yield f"| {COMPARISONS[row]} | {_scores(quality[row])} |"


def _scores(figures: Mapping[str, Any]) -> str:
    return "{perplexity:.2f} | {kl_divergence:.5f} | {top_token_agreement:.1%}".format_map(figures)
