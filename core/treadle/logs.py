"""The log and the progress bar of Treadle's own processes. The library sets up no logging."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

LEVELS = ("debug", "info", "warning", "error", "critical")


def log_to_stderr(level: str = "info") -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("treadle").setLevel(level.upper())
    logging.getLogger("treadle_api").setLevel(level.upper())


def printable(text: str) -> str:
    """Users' text for the log: it can neither start a line nor steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def progress_bar() -> "Progress":
    """On stderr, so that a command's result can be piped."""
    from rich.console import Console  # slow to import
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), redirect_stdout=False)
