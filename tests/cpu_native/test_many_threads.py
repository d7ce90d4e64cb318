"""How work is cut for far more threads than there are cores, and that the results stay the same."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.support import backends, families, models
from treadle.backend import AdaptedLinear, Adapter, Add, Caches, Embed, LowRank, SelectRows, Weight
from treadle.checkpoints.quantize import quantize
from treadle.contract.inputs import indexes
from treadle.models.families import read_layout
from treadle.models.layout import ProgramBuilder
from treadle.runtime.executable import Executable, lone_batch

MANY = [64, 128]
QKV, OUTPUT, GATE_UP, DOWN = "q_proj+k_proj+v_proj", "o_proj", "gate_proj+up_proj", "down_proj"


def layout_of(folder, family, **settings):
    models.small_config(family, num_hidden_layers=1, **settings).save_pretrained(folder)
    return read_layout(folder, ())


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """One layer of Qwen2.5-1.5B."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
    return layout_of(tmp_path_factory.mktemp("dense"), "qwen2", **sizes)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """One layer with experts of the size that Qwen3.5-35B-A3B has."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 512, "num_attention_heads": 16}
    counts = {"num_experts": 8, "num_experts_per_tok": 8}
    return layout_of(tmp_path_factory.mktemp("sparse"), "qwen3_moe", **sizes, **counts)


@cache
def kernels_with(threads, tier=None):
    return backends.kernels("cpu_native", tier, threads)


@pytest.fixture(scope="module", autouse=True)
def end_threads():
    yield
    kernels_with.cache_clear()


def count_work(layout, threads, *parts, tier=None, format="sym_int4"):
    """The fork-joins and the tasks of each op that has any, by its name."""
    kernels = kernels_with(threads, tier)

    def zeros(rows, columns=None):
        if columns is None:
            return torch.zeros(rows)
        row = quantize(torch.zeros(1, columns), format).tensors
        rest = {name: row[name].repeat(rows, 1) for name in ("codes", "scales")}
        return kernels.weights.load(Weight(format=format, **row | rest))

    executable, alike = Executable(kernels, layout, "float16"), cache(zeros)
    weights = {name: alike(*source.shape) for name, source in layout.weights.items()}
    step = executable.step(weights, executable.allocate([32], 0))
    _, ops = kernels.profiler.run(step, backends.batch_of(kernels.cache.block_size, *parts))
    return {op.name.split()[0]: (op.fork_joins, op.tasks) for op in ops if op.fork_joins}


@pytest.mark.parametrize("threads", MANY)
def test_a_layer_decodes_in_five_fork_joins(dense, threads):
    assert count_work(dense, threads, ([0] * 1000, 999, range(32))) == {
        QKV: (1, 64),
        "Attention": (1, 2 * 8),  # key heads, and segments of the context
        OUTPUT: (1, 48),
        GATE_UP: (1, 280),
        DOWN: (1, 48),
        "lm_head": (1, 10),
    }


@pytest.mark.parametrize("threads", MANY)
def test_a_rotated_weights_few_panels_are_cut_until_every_thread_has_tasks(dense, threads):
    work = count_work(dense, threads, ([0], 0, [0]), format="rot_int4")
    wanted = {64: [64, 3 * 48, 280, 6 * 48], 128: [3 * 64, 3 * 48, 280, 11 * 48]}[threads]
    assert [work[name] for name in (QKV, OUTPUT, GATE_UP, DOWN)] == [(1, n) for n in wanted]


@pytest.mark.parametrize("format", ["rot_int4", "rot_int6", "rot_int8"])
@pytest.mark.parametrize(("rows", "columns"), [(7, 1025), (70, 2100), (128, 1536)])
def test_a_panels_pieces_give_its_result_to_the_bit(tier, format, rows, columns):
    """With the bias, adapter and residual that follow them."""
    op = ProgramBuilder()
    x, residual = (op(SelectRows(), op(Embed(weight=name))) for name in "xr")
    op(Add(), op(AdaptedLinear(weight="w", bias="b"), x), residual)
    weights = {
        "x": quantize(torch.randn(4, columns), "fp32"),
        "r": quantize(torch.randn(4, rows), "fp32"),
        "w": quantize(torch.randn(rows, columns), format),
    }
    bias, a, b = torch.randn(rows), torch.randn(2, columns), torch.randn(rows, 2)
    adapter = Adapter({"w": (LowRank(first_row=0, a=a, b=b, scale=1.0),)})

    def run(threads):
        kernels = backends.kernels("cpu_native", tier, threads)
        loaded = {name: kernels.weights.load(weight) for name, weight in weights.items()}
        step = kernels.compile(op.program(), loaded | {"b": bias}, Caches(groups=()))
        results = []
        for owners in ([-1], [0], [0, -1, 0], [-1, 0, 0, 0]):
            batch = lone_batch(range(len(owners)), 32, 1)
            batch = replace(batch, adapters=(adapter,), adapter_indexes=indexes(owners))
            results.append(step(batch).clone())
        return torch.cat(results)

    assert torch.equal(run(5), run(1))


@pytest.mark.parametrize("threads", MANY)
def test_a_small_batch_is_cut_until_every_thread_has_a_task(dense, threads):
    batch = [([0], 0, [block]) for block in range(13)]  # too few to prepare in a fork-join
    work = count_work(dense, threads, *batch, tier="portable")  # whose tiles have 4 tokens
    wanted = {64: [(1, 64), (1, 2 * 48), (1, 280)], 128: [(1, 2 * 64), (1, 3 * 48), (1, 280)]}
    assert [work[name] for name in (QKV, OUTPUT, GATE_UP)] == wanted[threads]


@pytest.mark.parametrize("threads", MANY)
def test_experts_decode_in_two_fork_joins(sparse, threads):
    assert count_work(sparse, threads, ([0], 0, [0]))["Experts"] == (2, 8 * (2 * 16 + 64))


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_5_moe", "sym_int4"), ("gemma4", "sym_int8")]
)
def test_the_results_are_the_same_to_the_bit(family, format):
    def logprobs(threads):
        tokens = models.random_tokens(140)  # more than one segment of attention
        folder = families.folder_of(family)
        return backends.folder_logprobs(kernels_with(threads), folder, tokens, format=format)

    wanted = logprobs(1)
    for threads in MANY:
        assert torch.equal(logprobs(threads), wanted)
