"""`treadle quantize`: saves a model in a low-bit format."""

import argparse
import signal
import sys
from pathlib import Path

from treadle import TreadleError
from treadle.config import FORMATS, format_size
from treadle.logs import log_to_stderr
from treadle_api.flags import values
from treadle_api.flags.engine import add_model, engine_config, set_torch_threads

_CALIBRATION_TOKENS = 16384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--load-in-low-bit",
        required=True,
        metavar="FORMAT",
        help=f"{', '.join(FORMATS)}; auto keeps the codes of a model that is already quantized",
    )
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="text like what the model will read: slower to make, and closer to the original",
    )
    parser.add_argument(
        "--calibration-tokens",
        type=values.positive,
        metavar="N",
        help=f"the most to use, taken evenly from the file (default: {_CALIBRATION_TOKENS})",
    )
    add_model(parser, "--load-format", "--threads")


def run(args: argparse.Namespace) -> int:
    config, output = engine_config(args), args.output.expanduser().resolve()
    if args.calibration_tokens and not args.calibration:
        raise TreadleError("--calibration-tokens needs a text. Give it with --calibration FILE.")
    log_to_stderr()
    set_torch_threads(config)

    from treadle.quantization.convert import save_quantized

    # By default SIGTERM skips `finally` blocks, which would leave the unfinished folder behind.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        tokens = args.calibration_tokens or _CALIBRATION_TOKENS
        save_quantized(config, output, args.calibration, tokens)
    finally:
        signal.signal(signal.SIGTERM, previous)
    size = sum(path.stat().st_size for path in output.iterdir())
    print(f"Saved {format_size(size)} in {output}")
    return 0
