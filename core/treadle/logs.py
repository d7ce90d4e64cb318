"""The log format of Treadle's own processes. As a library, Treadle sets up no logging."""

import logging

LEVELS = ("debug", "info", "warning", "error", "critical")


def log_to_stderr(level: str = "info") -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("treadle").setLevel(level.upper())
    logging.getLogger("treadle_api").setLevel(level.upper())


def printable(text: str) -> str:
    """Users' text for the log: it can neither start a line nor steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
