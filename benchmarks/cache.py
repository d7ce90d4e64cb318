"""The work directory, where everything that is slow to make is made once."""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path


def add_work_dir_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir",
        type=lambda text: Path(text).expanduser().resolve(),
        default="~/.cache/treadle-benchmarks",
        help="where models, builds and logs are kept (default: %(default)s)",
    )


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, made under another name first so that an interrupted run leaves no half of it."""
    if not path.exists():
        print(f"making {path}", file=sys.stderr, flush=True)
        partial = path.with_name(f"{path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path
