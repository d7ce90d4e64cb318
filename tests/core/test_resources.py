import subprocess
import sys

import pytest

from treadle import TreadleError
from treadle.config import EngineConfig, parse_size
from treadle.engine.cache.size import CacheCosts, check_weights_fit, plan_cache
from treadle.resources import available_memory, choose_threads, machine_memory

GB = 10**9


@pytest.fixture
def machine(tmp_path):
    """Eight cores of two threads each, and whichever other files a test adds."""

    def make(files):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        siblings = {topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
        for name, text in {**siblings, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return make


V2 = {"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/box/cpu.max": "max 100000"}
V1 = {"proc/self/cgroup": "4:memory:/box\n2:cpu,cpuacct:/box"}


@pytest.mark.parametrize(
    ("files", "cpus", "threads"),
    [
        ({}, range(16), 8),
        ({}, [0, 8, 3], 2),
        (V2, range(16), 8),
        ({**V2, "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, range(16), 3),
        ({**V2, "sys/fs/cgroup/cpu.max": "50000 100000"}, range(16), 1),
        (
            {
                **V1,
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            range(16),
            4,
        ),
    ],
)
def test_threads_follow_affinity_cores_and_quota(machine, files, cpus, threads):
    assert choose_threads(machine(files), set(cpus))[0] == threads


@pytest.mark.parametrize(
    "files",
    [
        {
            **V2,
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "5000",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000",
        },
        {
            **V1,
            "sys/fs/cgroup/memory/box/memory.limit_in_bytes": "5000",
            "sys/fs/cgroup/memory/box/memory.stat": "total_rss 1000\ntotal_cache 3000",
        },
    ],
)
def test_memory_is_what_the_cgroup_leaves(machine, files):
    assert available_memory(machine(files)) == 4000


DENSE = CacheCosts(block_size=32, block_bytes=(10**6,), windows=(None,))


def plan(memory, context=8192, on_card=False, **settings):
    """A gigabyte of weights, and a megabyte for each block of 32 tokens."""
    config = EngineConfig(model="", **settings)
    result = plan_cache(config, context, memory, GB, DENSE, on_card)
    return result.shape.blocks[0], result.context


def test_the_cache_fits_the_model_and_the_memory():
    assert plan(64 * GB) == (4000, 8192)
    assert plan(3 * GB) == (1000, 8192)
    assert plan(64 * GB, context=160_000) == (5000, 160_000)
    assert plan(64 * GB, max_model_len=64, max_num_seqs=3) == (6, 64)
    assert plan(64 * GB, kv_cache_memory="100MB") == (100, 3200)


@pytest.mark.parametrize(
    ("memory", "settings", "message"),
    [
        (2 * GB, {"kv_cache_memory": "3GB"}, "weights leave 1.0 GB"),
        (9 * GB, {"kv_cache_memory": "10MB", "max_model_len": 999}, "holds 320 tokens"),
        (9 * GB, {"max_model_len": 9000}, "over the model's context of 8192"),
        (9 * GB, {"kv_cache_memory": "lots"}, "not a size"),
        (9 * GB, {"threads": 0}, "--threads must be from 1"),
        (9 * GB, {"load_in_low_bit": "int3"}, "Use one of: auto, sym_int4"),
    ],
)
def test_settings_that_cannot_be_met_are_errors(memory, settings, message):
    with pytest.raises(TreadleError, match=message):
        plan(memory, **settings)


def test_a_context_that_does_not_fit_is_shortened_unless_it_was_asked_for(caplog):
    assert plan(3 * GB, context=48_000) == (1000, 32_000)
    assert "The context is 32000 tokens, not the model's 48000" in caplog.text
    assert plan(3 * GB, context=48_000, max_model_len=48_000) == (1500, 48_000)


def test_on_a_card_the_cache_takes_what_its_share_leaves():
    assert plan(10 * GB, on_card=True) == (8000, 8192)
    assert plan(10 * GB, on_card=True, gpu_memory_utilization=0.5) == (4000, 8192)
    assert plan(10 * GB, on_card=True, max_num_seqs=2) == (512, 8192)


@pytest.mark.parametrize(
    ("memory", "on_card", "message"),
    [
        (10 * GB, False, "16.0 GB as bf16.* 10.0 GB that is free. Use .* sym_int8, .* 8.5 GB"),
        (9 * GB, True, "--gpu-memory-utilization.* sym_int4, which takes 4.5 GB"),
        (4 * GB, False, "No format takes under 4.5 GB"),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_a_format_that_would(memory, on_card, message):
    def sizes(format):
        return {format: {"bf16": 16, "sym_int8": 8.5, "sym_int4": 4.5}[format] * GB}

    config = EngineConfig(model="", load_in_low_bit="bf16")
    check_weights_fit(config, 20 * GB, on_card, sizes)
    with pytest.raises(TreadleError, match=message):
        check_weights_fit(config, memory, on_card, sizes)


def test_sizes():
    sizes = [parse_size(size) for size in ("512MB", "1.5 gb", "2GiB", "4G", 77)]
    assert sizes == [512 * 10**6, 1_500_000_000, 2 * 2**30, 4 * GB, 77]


@pytest.mark.parametrize(("data", "space", "left"), [(9000, "unlimited", 7976), (9000, 5000, 904)])
def test_a_ulimit_holds_for_one_process_and_not_for_all_together(machine, data, space, left):
    limits = f"Max data size   {data}   unlimited   bytes\nMax address space   {space}   unlimited"
    root = machine(
        {"proc/self/limits": limits, "proc/self/status": "VmSize:\t 4 kB\nVmData:\t 1 kB"}
    )
    assert available_memory(root) == left
    assert machine_memory(root) > 10**6


@pytest.mark.parametrize("limit", ["RLIMIT_DATA", "RLIMIT_AS"])
def test_the_kernel_grants_what_is_available_under_a_ulimit_and_no_more(limit):
    program = f"""
import mmap, resource
from treadle.resources import available_memory
resource.setrlimit(resource.{limit}, (300_000_000, 300_000_000))
left = available_memory()
held = mmap.mmap(-1, left - 4_000_000, mmap.MAP_PRIVATE)
print("granted", flush=True)
mmap.mmap(-1, 8_000_000, mmap.MAP_PRIVATE)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "granted\n"
    assert "Cannot allocate memory" in result.stderr
