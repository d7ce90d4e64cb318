"""The anonymous memory that a model takes at the peak of loading, and once loaded. Linux only."""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cache import add_work_dir_argument
from benchmarks.checkpoints import checkpoint
from benchmarks.models import MODELS
from treadle.checkpoints.folder import read_config
from treadle.config import EngineConfig
from treadle.engine.model import load_model
from treadle.models.finding import find_model

_SAMPLE_SECONDS = 0.005


def _anonymous_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def _peak_until(done: threading.Event) -> int:
    peak = 0
    while not done.wait(_SAMPLE_SECONDS):
        peak = max(peak, _anonymous_bytes())
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a folder, a GGUF file, or one of: {', '.join(MODELS)}")
    parser.add_argument("--load-in-low-bit", default="auto")
    add_work_dir_argument(parser)
    args = parser.parse_args()
    path = checkpoint(args.model, args.work_dir) if args.model in MODELS else Path(args.model)
    config = EngineConfig(model=str(path), load_in_low_bit=args.load_in_low_bit, max_model_len=512)
    folder, done = find_model(config), threading.Event()
    read_config(folder)  # imports transformers, which is no part of the model

    before = _anonymous_bytes()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(_peak_until, done)
        try:
            model = load_model(config, folder)
        finally:
            done.set()
    sizes = {"Before loading": before, "Peak": peak.result(), "Loaded": _anonymous_bytes()}
    if path.is_file():
        sizes["File"] = path.stat().st_size
    print(f"{model.weight_format} on {model.backend}")
    for name, size in sizes.items():
        print(f"{name}: {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
