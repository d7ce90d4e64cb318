"""`faulty`: the native backend, with faults that a prompt or a file sets off.

Start a server with `--backend faulty` and the variables from `install(folder)`. A step misbehaves
when it holds one of the token ids below. They are in the padding of the test models' vocabulary, so
no text has them, and the model never generates them. Any other step gives what cpu_native gives.
"""

import ctypes
import os
import signal
import time
import traceback
from pathlib import Path

from treadle.backend import hookimpl
from treadle_cpu_native import plugin as native
from treadle_cpu_native.plugin import *  # noqa: F403

RAISE, NAN, SEGFAULT, OUT_OF_MEMORY, DEADLOCK, SPIN, SLOW, BUSY = TRIGGERS = range(290, 298)


class Faults:
    """Switches that a test sets while the server runs."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def environment(self):
        paths = [self.folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
        path = os.pathsep.join(str(each) for each in paths if each)
        return {"PYTHONPATH": path, "TEST_FAULTS": str(self.folder)}

    def set(self, name, value):
        """step_seconds: every step sleeps. slow_seconds: one with SLOW does, 1 if not set.
        One with BUSY computes for as long. load_seconds: loading sleeps. broken: it fails.
        held: steps wait until it is 0 again. freeze: the next step never ends, and nothing else
        in its process runs.
        """
        (new := self.folder / f"{name}.new").write_text(str(value))
        new.replace(self.folder / name)

    def get(self, name, default=0):
        path = self.folder / name
        return float(path.read_text()) if path.exists() else default

    @property
    def triggered(self):
        """How many steps with a trigger have begun."""
        path = self.folder / "triggered"
        return path.stat().st_size if path.exists() else 0


def install(folder):
    (metadata := Path(folder) / "faulty-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[treadle.backends]\nfaulty = {__name__}\n")
    return Faults(folder)


@hookimpl
def treadle_compile(runtime, program, weights, caches):
    step = native.treadle_compile(runtime, program, weights, caches)
    if any(frame.name == "self_test" for frame in traceback.extract_stack()):
        return step  # its random tokens would be triggers
    faults = Faults(os.environ["TEST_FAULTS"])

    def faulty_step(batch):
        logits = step(batch)
        if faults.get("broken"):
            raise RuntimeError("the device is gone")
        time.sleep(faults.get("step_seconds"))
        while faults.get("held"):
            time.sleep(0.01)
        if faults.get("freeze"):
            faults.set("freeze", 0)  # so that the engine which replaces this one works
            _misbehave(DEADLOCK, logits, faults)
        logits[:, TRIGGERS.start : TRIGGERS.stop] = -1e4
        for trigger in set(batch.tokens.tolist()).intersection(TRIGGERS):
            with (faults.folder / "triggered").open("ab") as count:
                count.write(b".")
            _misbehave(trigger, logits, faults)
        return logits

    time.sleep(faults.get("load_seconds"))
    return faulty_step


def _misbehave(trigger, logits, faults):
    if trigger == RAISE:
        raise RuntimeError("an injected fault")
    if trigger == NAN:
        logits[:] = float("nan")  # the other requests' too
    elif trigger == SEGFAULT:
        ctypes.string_at(0)
    elif trigger == OUT_OF_MEMORY:
        os.kill(os.getpid(), signal.SIGKILL)
    elif trigger == DEADLOCK:
        ctypes.PyDLL(None).sleep(3600)  # with the GIL held
    elif trigger == SLOW:
        time.sleep(faults.get("slow_seconds", 1))
    end = time.monotonic() + faults.get("slow_seconds", 1)
    while trigger == SPIN or (trigger == BUSY and time.monotonic() < end):
        pass
