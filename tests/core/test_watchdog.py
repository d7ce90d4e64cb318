"""What counts as progress, judged on real processes."""

import asyncio
import subprocess
import sys

import pytest

from treadle.workers.child import Watchdog

TIMEOUT = 0.2
ASLEEP, SPINNING = "import time; time.sleep(99)", "while True: pass"
GROWING = "import time\nheld = []\nfor _ in range(9999): held += [b'.' * 2**18]; time.sleep(0.01)"


def verdict(program, seconds, is_loaded=True, answers=False):
    async def watch(pid):
        watchdog = Watchdog(TIMEOUT)
        if is_loaded:
            watchdog.feed()
        stall = asyncio.create_task(watchdog.wait_for_stall(pid))
        for _ in range(int(seconds / watchdog.interval)):
            if answers:
                watchdog.feed()
            if (await asyncio.wait([stall], timeout=watchdog.interval))[0]:
                return stall.result()
        return None

    command = [sys.executable, "-Suc", f"print()\n{program}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            return asyncio.run(watch(process.pid))
        finally:
            process.kill()


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_process_that_sleeps_for_good_has_stalled(is_loaded):
    assert verdict(ASLEEP, 30, is_loaded) == "made no progress and used no CPU for 0.2 s"


@pytest.mark.parametrize("program", [SPINNING, GROWING], ids=["spinning", "growing"])
def test_a_step_that_never_ends_has_stalled_however_busy_it_is(program):
    assert verdict(program, 30).startswith("made no progress")


def test_a_load_that_gets_on_and_an_engine_that_answers_have_not():
    assert verdict(GROWING, 7 * TIMEOUT, is_loaded=False) is None
    assert verdict(ASLEEP, 7 * TIMEOUT, answers=True) is None
