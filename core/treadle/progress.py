"""The progress bar of long work."""

from rich.console import Console
from rich.progress import Progress


def progress_bar() -> Progress:
    """On stderr, so that a command's result can be piped."""
    return Progress(console=Console(stderr=True), redirect_stdout=False)
