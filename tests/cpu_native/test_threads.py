"""Where threads run and when they sleep, on described cores that are really two."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.servers import wait_until
from treadle import TreadleError
from treadle.backend import NumaNode, Setup
from treadle.runtime.plugins import load_plugin
from treadle_cpu_native import _native, kernels, threads

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
A, B = (frozenset({cpu}) for cpu in (sorted(os.sched_getaffinity(0)) * 2)[:2])
FOUR_CORES = (NumaNode(cores=(A, B, A, B)),)


class Machine:
    """Its clock and its counts of CPU time move only when the test says so."""

    def __init__(self, path):
        self.path, self.seconds, self.ours, self.others = path, 0, 0, 0
        self.pass_time(0)

    def pass_time(self, others, ours=3):
        """For three seconds, this many cores run other processes, and this many run ours."""
        self.seconds += 3
        self.ours += 3 * ours
        self.others += 3 * others
        ticks = round((self.ours + self.others) * os.sysconf("SC_CLK_TCK") / 2)
        lines = (f"cpu{cpu} {ticks} 0 0 {self.seconds} 0 0 0 0 0 0\n" for cpu in (*A, *B))
        self.path.write_text(f"cpu  9 9 9 9 9 9 9 9 0 0\n{''.join(lines)}ctxt 5\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path / "stat")
    clock = SimpleNamespace(monotonic=lambda: machine.seconds, process_time=lambda: machine.ours)
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "_CPU_TIMES", machine.path)
    return machine


def open_runtime(count, nodes, **options):
    device = load_plugin("cpu_native").probe.devices[0]
    return threads.Runtime(Setup(device=device, threads=count, nodes=nodes, options=options))


def places(runtime):
    """The CPUs of the caller and of each worker during a step, of the two that are described."""
    before = os.sched_getaffinity(0)
    with runtime.working():
        found = [os.sched_getaffinity(thread) & (A | B) for thread in (0, *runtime.worker_ids())]
    assert os.sched_getaffinity(0) == before
    return found


def test_threads_are_pinned_only_while_no_other_program_wants_their_cores(machine):
    runtime = open_runtime(4, FOUR_CORES)
    assert places(runtime) == [A | B] * 4
    for others, wanted in [(0.2, [A, B, A, B]), (1, [A | B] * 4), (0, [A, B, A, B])]:
        machine.pass_time(others)
        assert places(runtime) == wanted
    machine.pass_time(0)
    machine.path.unlink()
    assert places(runtime) == [A | B] * 4


@pytest.mark.parametrize(
    ("count", "nodes", "options"),
    [
        (4, FOUR_CORES, {"pin_threads": "off"}),
        (5, FOUR_CORES, {}),
        (4, (NumaNode(cores=(A, B) * 4),), {}),
        (2, (NumaNode(cores=(A, B)),), {}),
        (4, (), {}),
    ],
    ids=["turned off", "oversubscribed", "cores to spare", "few threads", "no topology"],
)
def test_threads_stay_free(machine, count, nodes, options):
    runtime = open_runtime(count, nodes, **options)
    machine.pass_time(0)
    assert places(runtime) == [A | B] * count


def test_a_split_models_threads_always_keep_to_their_nodes(machine):
    runtime = open_runtime(6, (NumaNode(cores=(B,), number=0), NumaNode(cores=(A, A), number=0)))
    assert places(runtime) == [B, B, A, A, A, A]


def test_a_bad_value_of_the_option_is_named():
    with pytest.raises(TreadleError, match=r"pin_threads is 'yes'\. Give auto or off"):
        open_runtime(1, (), pin_threads="yes")


def test_threads_spin_after_a_step_if_they_have_their_cores_and_then_sleep(machine, monkeypatch):
    monkeypatch.setattr(threads, "_LINGER_SECONDS", 0.5)
    runtime = open_runtime(4, FOUR_CORES)
    weight = _native.PackedWeight(runtime, "fp32", torch.zeros(256, 128).view(torch.uint8))

    def states():
        files = (Path(f"/proc/self/task/{thread}/stat") for thread in runtime.worker_ids())
        return {file.read_text().rpartition(")")[2].split()[0] for file in files}

    def states_after_a_step():
        with runtime.working():
            kernels.matmul(runtime, torch.zeros(1, 128), weight)
        time.sleep(0.1)
        return states()

    wait_until(lambda: states_after_a_step() == {"S"})
    machine.pass_time(0)
    wait_until(lambda: states_after_a_step() == {"R"})
    wait_until(lambda: states() == {"S"})
