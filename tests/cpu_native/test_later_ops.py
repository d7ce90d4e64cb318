"""What the contract's checks of the later ops leave out: bad indexes, bad values and odd sizes."""

from dataclasses import replace

import pytest
import torch

from tests.support import backends
from treadle.backend import (
    Caches,
    CacheSpec,
    CausalConv,
    DeltaRule,
    Embed,
    Experts,
    GroupAttention,
    GroupWrite,
    Route,
    SelectRows,
    Split,
    Weight,
)
from treadle.contract.inputs import indexes
from treadle.contract.weights import encode
from treadle.models.layout import ProgramBuilder
from treadle.runtime.executable import lone_batch
from treadle.runtime.interpreter import Interpreter


@pytest.fixture(scope="module")
def kernels():
    return backends.kernels("cpu_native")


class Model:
    """Ops over the rows of a table, whose columns are cut into `inputs`."""

    def __init__(self, table, *widths):
        self.op, self.weights = ProgramBuilder(), {"table": Weight(format="fp32", codes=table)}
        embedded = self.op(Embed(weight="table"))
        self.inputs = self.op.emit(Split(widths=widths), (embedded,), len(widths))
        self.batch = lone_batch(range(len(table)), 32, 1)

    def experts(self, count, hidden, inner, formats=("fp32",) * 3):
        names, shapes = {}, [(inner, hidden), (inner, hidden), (hidden, inner)]
        for part, shape, format in zip(("gates", "ups", "downs"), shapes, formats, strict=True):
            names[part] = tuple(f"{part} {i}" for i in range(count))
            self.weights |= {name: encode(torch.randn(shape) / 8, format) for name in names[part]}
        return Experts(**names, function="silu")

    def run(self, kernels, states=None, is_compiled=True, **fields):
        weights = {
            name: kernels.weights.load(weight) if isinstance(weight, Weight) else weight
            for name, weight in self.weights.items()
        }
        spec = CacheSpec(layers=1, kv_heads=1, head_size=8, dtype="float32")
        caches = Caches(groups=(kernels.cache.allocate(spec, 1),) * 2, states=states)
        arguments = self.op.program(), weights, caches
        step = kernels.compile(*arguments) if is_compiled else Interpreter(kernels, *arguments)
        fields = {name: None if each is None else indexes(each) for name, each in fields.items()}
        return step(replace(self.batch, **fields)).clone()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_any_logits_route_to_real_experts_and_nan_shows_in_the_weights(kernels, scoring):
    nan, inf = torch.nan, torch.inf
    rows = [[1, 2, 3, nan, 0], [nan] * 5, [inf, 0, -inf, inf, 1], [-inf] * 5, [7] * 5]
    model = Model(torch.tensor(rows), 5)
    model.op(SelectRows(), model.op(Route(top_k=2, scoring=scoring), *model.inputs))
    numbers, shares = model.run(kernels).chunk(2, dim=1)
    assert all(0 <= first < second < 5 for first, second in numbers.tolist())
    assert shares[:2].isnan().all()
    assert (numbers[4].tolist(), shares[4].tolist()) == ([0, 1], [0.5, 0.5])


@pytest.mark.parametrize("numbers", [[0, 3], [-1, 0], [1, 1], [2, 1], [0, torch.nan], [0, 1e30]])
def test_a_route_to_no_real_expert_is_refused(kernels, numbers):
    model = Model(torch.tensor([[*[1.0] * 8, *numbers, 0.5, 0.5]]), 8, 4)
    model.op(model.experts(3, 8, 8), *model.inputs)
    with pytest.raises(ValueError, match="numbers of real experts"):
        model.run(kernels)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"gates": ("gates 0", "wide")}, "share a shape and a format"),
        ({"gates": ("wide", "wide")}, "width is 9, not 8"),
        ({"ups": ("ups 0",)}, "number of matrices is 1, not 2"),
        ({"downs": ()}, "at least one"),
        ({"up_biases": ("short",)}, "number of biases is 1, not 2"),
        ({"down_biases": ("short", "short")}, "bias's size is 7, not 8"),
    ],
)
def test_experts_that_do_not_fit_together_are_refused(kernels, fields, complaint):
    model = Model(torch.zeros(1, 10), 8, 2)
    model.weights |= {"wide": encode(torch.ones(8, 9), "fp32"), "short": torch.ones(7)}
    model.op(replace(model.experts(2, 8, 8), **fields), *model.inputs)
    with pytest.raises(ValueError, match=complaint):
        model.run(kernels)


@pytest.mark.parametrize("formats", [("sym_int4",) * 3, ("sym_int8", "fp32", "mxfp4")], ids=str)
def test_crowded_experts_give_each_selected_row_what_it_would_get_alone(native, formats):
    """There are several waves, and an expert has more tokens than one product takes."""
    model = Model(torch.randn(330, 43), 40, 3)
    x, logits = (model.op(SelectRows(), value) for value in model.inputs)
    model.op(model.experts(3, 40, 33, formats), x, model.op(Route(top_k=2), logits))
    together = model.run(native)
    assert torch.equal(model.run(native, logit_rows=[5, 329]), together[[5, 329]])
    assert model.run(native, logit_rows=[]).shape == (0, 40)
    wanted = model.run(native, is_compiled=False)
    assert (together - wanted).norm() < 1e-3 * wanted.norm()


def recurrent(kind, **changes):
    model = Model(torch.randn(3, 14), 12, 1, 1)
    model.weights |= {"one": torch.zeros(1), "two": torch.zeros(2), "taps": torch.ones(24)}
    if kind is CausalConv:
        op, inputs = CausalConv(weight="taps", size=2, state=16), model.inputs[:1]
    else:
        sizes = {"key_heads": 1, "value_heads": 1, "key_size": 4, "value_size": 4}
        op, inputs = DeltaRule(**sizes, log_rates="one", bias="one", state=16), model.inputs
    model.op(replace(op, **changes), *inputs)
    return model


@pytest.mark.parametrize("kind", [CausalConv, DeltaRule])
@pytest.mark.parametrize(
    ("width", "fields", "complaint"),
    [
        (27, {}, "within a row of the states"),
        (32, {"state_sources": [2]}, "sources must be from -1 to 1"),
        (32, {"state_sources": [-1, -1]}, "number of state sources"),
        (32, {"state_sources": None}, "needs states"),
        (32, {"state_targets": [0, -2, 1]}, "targets must be from -1 to 1"),
        (32, {"state_targets": [0]}, "number of state targets"),
        (32, {"state_sources": [1], "state_targets": [-1, 1, 0]}, "both a source and a target"),
        (32, {"starts": [0, 4]}, "starts must rise"),
    ],
)
def test_recurrent_ops_check_their_states_before_they_write(
    kernels, kind, width, fields, complaint
):
    states = torch.ones(2, width)
    with pytest.raises(ValueError, match=complaint):
        recurrent(kind).run(kernels, states, **fields)
    assert states.eq(1).all()


@pytest.mark.parametrize(
    ("kind", "changes", "complaint"),
    [
        (CausalConv, {"size": 3}, "number of weights is 24, not 36"),
        (CausalConv, {"bias": "two"}, "bias's size"),
        (CausalConv, {"state": -16}, "within a row"),
        (DeltaRule, {"key_size": 513}, "from 1 to 512"),
        (DeltaRule, {"key_size": 5}, "input's width"),
        (DeltaRule, {"key_heads": 2}, "multiple of the key heads"),
        (DeltaRule, {"bias": "two"}, "bias's size"),
    ],
)
def test_recurrent_ops_check_their_sizes(kernels, kind, changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        recurrent(kind, **changes).run(kernels, torch.ones(2, 64))


def test_grouped_ops_check_their_group_and_sinks(kernels):
    model = Model(torch.randn(3, 8), 8)
    model.op.emit(GroupWrite(group=1, layer=0), model.inputs * 2, outputs=0)
    model.op(SelectRows(), *model.inputs)
    with pytest.raises(ValueError, match="cache group must be from 0 to 0"):
        model.run(kernels)
    model = Model(torch.randn(3, 8), 8)
    model.weights["sinks"] = torch.zeros(2)
    model.op(GroupAttention(group=0, layer=0, scale=1, sinks="sinks"), *model.inputs)
    with pytest.raises(ValueError, match="number of sinks is 2, not 1"):
        model.run(kernels)


def test_every_exponent_of_mxfp4_is_read_exactly(native):
    exponents = torch.arange(256, dtype=torch.uint8)[:, None]
    weight = Weight(format="mxfp4", codes=torch.ones(256, 1, dtype=torch.int8), scales=exponents)
    loaded, wanted = native.weights.load(weight), weight.dequantize()
    assert torch.equal(native.weights.rows(loaded, indexes(range(256))), wanted)
    for tokens in (1, 7):
        got = native.matmul(torch.ones(tokens, 1), loaded)
        torch.testing.assert_close(got, wanted.T.expand(tokens, -1), rtol=1e-4, atol=0)
