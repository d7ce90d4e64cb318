"""Refuses a grammar that does not compile, before it reaches the engine."""

import hashlib
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from treadle.errors import InvalidRequestError, TreadleError

_TRIAL = (sys.executable, "-P", str(Path(__file__).with_name("trial.py")))
_REMEMBERED = 4096


class GrammarChecker:
    def __init__(self) -> None:
        self._passed: set[bytes] = set()
        # A burst of requests with one new schema waits for one trial.
        self._turns = [threading.Lock() for _ in range(256)]

    def check(self, grammars: Sequence[tuple[str, str]]) -> None:
        """Each grammar comes after the name of the field that it was made from."""
        text = json.dumps([grammar for _, grammar in grammars]).encode()
        digest = hashlib.blake2b(text, digest_size=16).digest()
        if digest in self._passed:
            return
        with self._turns[digest[0]]:
            if digest in self._passed:
                return
            if failure := _try(text):
                raise cannot_enforce(grammars[failure[0]][0], failure[1])
            if len(self._passed) >= _REMEMBERED:
                self._passed.clear()
            self._passed.add(digest)


def cannot_enforce(field: str, cause: str) -> InvalidRequestError:
    line = " ".join(cause.replace("<non-verbose/>", "").split())
    line = line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"
    return InvalidRequestError(f"{field} cannot be enforced ({line}). Mend or simplify it.", field)


def _try(grammars: bytes) -> tuple[int, str] | None:
    trial = subprocess.run(_TRIAL, input=grammars, capture_output=True, check=False)
    if trial.returncode < 0:
        return -1, "it is too deep or too slow to compile"
    if not trial.stdout:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TreadleError(f"The grammar compiler did not run ({cause}). Reinstall llguidance.")
    failure: tuple[int, str] | None = json.loads(trial.stdout)
    return failure
