"""A flag as data, so that the command line and a config file are read by one table."""

from typing import Any


class Flag:
    def __init__(self, *names: str, **options: Any) -> None:
        """Takes what argparse's `add_argument` does."""
        self.names = names
        self.options = options
        self.dest: str = options.get("dest") or names[0].removeprefix("--").replace("-", "_")


def with_dashes(argument: str) -> str:
    """`--max_model_len=4_096` as `--max-model-len=4_096`. Any other argument is left alone."""
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value
