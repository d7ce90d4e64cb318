"""Engines' shares of made-up machines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.resources import parse_cpus
from treadle.workers.cards import find_cards
from treadle.workers.placement import divide, whole_nodes

MB = 1 << 20


def machine(root, nodes, siblings=None, files=()):
    """`siblings` is the distance between the two threads of a core."""
    files = dict(files)
    for number, cpus in nodes.items():
        node = f"sys/devices/system/node/node{number}"
        files[f"{node}/cpulist"] = cpus + "\n"
        sizes = {"MemTotal": 999, "MemFree": 6, "Active(file)": 2, "Inactive(file)": 4}
        lines = (f"Node {number} {name}:   {size * 1024} kB\n" for name, size in sizes.items())
        files[f"{node}/meminfo"] = "".join(lines)
        for cpu in parse_cpus(cpus) if siblings else ():
            pair = f"{cpu % siblings},{cpu % siblings + siblings}\n"
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = pair
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def shares(root, allowed, size, cards=(), threads=None):
    return [(sorted(p.cpus), p.threads) for p in divide(root, set(allowed), size, cards, threads)]


@pytest.fixture(scope="module")
def two_sockets(tmp_path_factory):
    return machine(tmp_path_factory.mktemp("sys"), {0: "0-3,8-11", 1: "4-7,12-15"}, siblings=8)


def test_auto_gives_each_node_an_engine_with_a_thread_for_each_core(two_sockets):
    assert shares(two_sockets, range(16), "auto") == [
        ([0, 1, 2, 3, 8, 9, 10, 11], 4),
        ([4, 5, 6, 7, 12, 13, 14, 15], 4),
    ]


def test_engines_on_one_node_share_its_memory_and_never_a_core(two_sockets):
    assert shares(two_sockets, range(16), 4)[:2] == [([0, 1, 8, 9], 2), ([2, 3, 10, 11], 2)]
    memory = [[p.memory for p in divide(two_sockets, set(range(16)), n, (), None)] for n in (2, 3)]
    assert memory == [[12 * MB] * 2, [6 * MB, 6 * MB, 12 * MB]]


def test_interleaved_sparse_and_memory_only_nodes(tmp_path):
    root = machine(tmp_path, {0: "0,2,4", 2: "", 10: "1,3,5", 3: "6"})
    assert shares(root, range(6), "auto") == [([0, 2, 4], 3), ([1, 3, 5], 3)]
    assert shares(root, range(7), 2) == [([0, 2, 4], 3), ([1, 3, 5, 6], 4)]


def test_engines_that_are_split_get_that_many_whole_nodes_each(tmp_path):
    root = machine(tmp_path, {number: f"{2 * number}-{2 * number + 1}" for number in range(5)})
    count, cpus = whole_nodes(root, set(range(10)), "auto", 2)
    assert shares(root, cpus, count) == [([0, 1, 2, 3], 4), ([4, 5, 6, 7], 4)]
    with pytest.raises(TreadleError, match="needs 6 NUMA nodes, and the allowed CPUs are on 5"):
        whole_nodes(root, set(range(10)), 3, 2)


def test_only_allowed_cpus_are_used(two_sockets):
    assert shares(two_sockets, [1, 2, 9], "auto") == [([1, 2, 9], 2)]


def test_a_machine_without_nodes_is_one(tmp_path):
    assert shares(tmp_path, range(4), "auto") == [([0, 1, 2, 3], 4)]
    assert shares(tmp_path, range(4), 2, threads=7) == [([0, 1], 7), ([2, 3], 7)]


def test_a_cpu_quota_is_shared(tmp_path):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "400000 100000"}
    root = machine(tmp_path, {0: "0-7", 1: "8-15"}, files=files)
    assert [threads for _, threads in shares(root, range(16), "auto")] == [2, 2]
    with pytest.raises(TreadleError, match=r"only 4 can be used \(the cgroup allows 4 CPUs"):
        shares(root, range(16), 5)


def test_each_card_gets_an_engine(two_sockets):
    cards = ["xpu:0", "xpu:1", "xpu:3"]
    assert [p.device for p in divide(two_sockets, set(range(16)), "auto", cards, None)] == cards
    with pytest.raises(TreadleError, match="4 engines need a GPU each"):
        shares(two_sockets, range(16), 4, cards)


def test_a_backend_on_the_cpu_has_no_cards():
    assert find_cards(EngineConfig(model="m", backend="reference")) == []


@given(allowed=st.sets(st.integers(0, 15), min_size=1), data=st.data())
def test_every_allowed_cpu_goes_to_one_engine(two_sockets, allowed, data):
    size = data.draw(st.integers(1, len({cpu % 8 for cpu in allowed})))
    found = shares(two_sockets, allowed, size)
    assert len(found) == size
    assert sorted(cpu for cpus, _ in found for cpu in cpus) == sorted(allowed)
    for cpus, threads in found:
        assert threads == len({cpu % 8 for cpu in cpus}) > 0
        assert size == 1 or len({cpu % 8 // 4 for cpu in cpus}) == 1
