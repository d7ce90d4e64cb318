"""Some of `treadle serve`'s flags, for the other commands that open a model or a backend."""

import argparse
import dataclasses

from treadle.config import EngineConfig, parse_options
from treadle_api.flags.own import own_flags


def add_engine_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    for flag in (flag for group in own_flags().values() for flag in group):
        if flag.names[0] in names:
            parser.add_argument(*flag.names, default=argparse.SUPPRESS, **flag.options)


def add_model(parser: argparse.ArgumentParser, *names: str) -> None:
    """MODEL, the flags that say where its files are, and these others."""
    parser.add_argument("model", metavar="MODEL", help="a hub name, folder or GGUF file")
    add_engine_flags(parser, "--revision", "--download-dir", "--hf-token", "--tokenizer", *names)


def backend_options(args: argparse.Namespace) -> dict[str, str]:
    return parse_options(getattr(args, "backend_option", ()))


def engine_config(args: argparse.Namespace) -> EngineConfig:
    names = (field.name for field in dataclasses.fields(EngineConfig))
    given = {name: getattr(args, name) for name in names if name in args}
    return EngineConfig(backend_options=backend_options(args), **given)


def set_torch_threads(config: EngineConfig) -> None:
    """By itself PyTorch takes every core, whatever the cgroup allows."""
    import torch

    from treadle.resources import choose_threads

    torch.set_num_threads(config.threads or choose_threads()[0])
