"""Refuses a grammar that does not compile, or relaxes a schema, before it reaches the engine."""

import hashlib
import json
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from treadle.errors import InvalidRequestError, TreadleError
from treadle.text.structured.relaxing import (
    Schema,
    needed_edits,
    relaxed,
    remove_huge_integers,
    remove_huge_lengths,
)

_log = logging.getLogger(__name__)
_TRIAL = (sys.executable, "-P", str(Path(__file__).with_name("trial.py")))
_REMEMBERED = 4096
_SEARCH_SECONDS = 5  # of CPU time in this process. The trial has a limit of its own.
_TOO_SLOW = "it is too deep or too slow to compile"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class GrammarChecker:
    def __init__(self) -> None:
        # By digest: the edits that a schema needs, or none for grammars that passed.
        self._known: dict[bytes, frozenset[int]] = {}
        # A burst of requests with one new schema waits for one trial.
        self._turns = [threading.Lock() for _ in range(256)]
        self._logged: set[str] = set()

    def check(self, grammars: Sequence[tuple[str, str]]) -> None:
        """Each grammar comes after the name of the field that it was made from."""

        def try_each(trial: _Trial) -> frozenset[int]:
            for field, grammar in grammars:
                if problem := trial.problem(grammar, field):
                    raise _refusal(trial, grammar, field, problem)
            return frozenset()

        self._once(json.dumps([grammar for _, grammar in grammars]), try_each)

    def relax(self, schema: Schema, field: str) -> Schema:
        """The schema without what cannot be enforced. It takes the argument over."""
        huge = remove_huge_integers(schema) | remove_huge_lengths(schema)
        text = json.dumps(schema)
        edits = self._once(text, lambda trial: trial.needed_edits(text, field))
        schema, keywords = relaxed(text, edits)
        for keyword in sorted((keywords | huge) - self._logged):
            self._logged.add(keyword)
            _log.warning(
                "A schema's %s cannot be enforced as written, so a reply may break it. A request "
                "with strict: true is refused instead. This is logged once for each keyword.",
                keyword,
            )
        return schema

    def _once(self, text: str, find: Callable[["_Trial"], frozenset[int]]) -> frozenset[int]:
        digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
        if (found := self._known.get(digest)) is not None:
            return found
        with self._turns[digest[0]]:
            if (found := self._known.get(digest)) is None:
                with _Trial() as trial:
                    found = find(trial)
                if len(self._known) >= _REMEMBERED:
                    self._known.clear()
                self._known[digest] = found
            return found


def cannot_enforce(field: str, cause: str) -> InvalidRequestError:
    line = " ".join(cause.replace("<non-verbose/>", "").split())
    line = line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"
    return InvalidRequestError(f"{field} cannot be enforced ({line}). Mend or simplify it.", field)


def _refusal(trial: "_Trial", grammar: str, field: str, problem: str) -> InvalidRequestError:
    """llguidance's own message does not always name the keyword."""
    keywords: set[str] = set()
    for part in json.loads(grammar)["grammars"]:
        if "json_schema" in part:
            text = json.dumps(part["json_schema"])
            keywords |= relaxed(text, trial.needed_edits(text, field))[1]
    if keywords:
        problem = f"its {' and '.join(sorted(keywords))}: {problem}"
    return cannot_enforce(field, problem)


class _Trial:
    """A process that runs trial.py, from the first question on."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = time.thread_time() + _SEARCH_SECONDS

    def __enter__(self) -> "_Trial":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    def needed_edits(self, text: str, field: str) -> frozenset[int]:
        def compiles(schema: Schema) -> bool:
            if time.thread_time() > self._deadline:
                raise cannot_enforce(field, _TOO_SLOW)
            problem = self.problem(json.dumps({"grammars": [{"json_schema": schema}]}), field)
            # A schema that contradicts itself is a mistake, which must not be hidden.
            return not problem or problem.startswith("Unsatisfiable")

        return needed_edits(text, compiles)

    def problem(self, grammar: str, field: str) -> str:
        """What is wrong with the grammar, if anything."""
        process = self._process = self._process or _start()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(grammar).encode() + b"\n")
            process.stdin.flush()
        if answer := process.stdout.readline():
            return str(json.loads(answer))
        self._process = None
        errors = process.communicate()[1]
        if process.returncode < 0:
            raise cannot_enforce(field, _TOO_SLOW)
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise TreadleError(f"The grammar compiler did not run ({cause}). Reinstall llguidance.")


def _start() -> subprocess.Popen[bytes]:
    """A signal to stop may go to all of the server's processes, and its requests must still drain.

    A new process inherits the blocked signals, so it is safe from its first instruction.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        pipe = subprocess.PIPE
        return subprocess.Popen(_TRIAL, stdin=pipe, stdout=pipe, stderr=pipe)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
