"""The log format of Treadle's own processes. As a library, Treadle sets up no logging."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("treadle").setLevel(logging.INFO)
    logging.getLogger("treadle_api").setLevel(logging.INFO)
