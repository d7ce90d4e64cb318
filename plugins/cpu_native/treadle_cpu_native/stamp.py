"""Refuses a native library that was built for other Python code than this."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from treadle.backend import TreadleError
from treadle_cpu_native import _native


def check_stamp() -> None:
    """The build stamps the library with the version and a digest of its stub, as here."""
    interface = hashlib.sha256(Path(__file__).with_name("_native.pyi").read_bytes()).hexdigest()
    wanted, found = f"{version('treadle')}+{interface[:8]}", getattr(_native, "STAMP", "no version")
    if found != wanted:
        raise TreadleError(
            f"its native library was built for {found}, and its Python code is {wanted}. "
            "Reinstall Treadle, which rebuilds the library."
        )
