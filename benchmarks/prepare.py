"""Make the engines' model files ahead of time. `benchmarks.compare` makes any that are missing."""

import argparse

from benchmarks.cache import add_work_dir_argument
from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_export import gguf_file
from benchmarks.models import FORMATS, MAIN_MODEL, MODELS
from benchmarks.openvino_export import openvino_model, openvino_python
from benchmarks.records import ALL_ENGINES, ENGINES, LLAMA, OPENVINO


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, choices, default in (
        ("--models", MODELS, [MAIN_MODEL]),
        ("--formats", FORMATS, FORMATS[:1]),
        ("--engines", ALL_ENGINES, ENGINES),
    ):
        text = f"default: {' '.join(default)}"
        parser.add_argument(flag, nargs="+", choices=choices, default=default, help=text)
    add_work_dir_argument(parser)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection_arguments(parser)
    args = parser.parse_args()
    for model in args.models:
        source = checkpoint(model, args.work_dir)
        print(source)
        for weight_format in args.formats:
            if LLAMA in args.engines:
                print(gguf_file(source, weight_format))
            if OPENVINO in args.engines:
                print(openvino_model(source, weight_format, openvino_python(args.work_dir)))


if __name__ == "__main__":
    main()
