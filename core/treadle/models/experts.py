"""A mixture of experts: a router that chooses a few small MLPs for each token, and those MLPs."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.backend import Experts, Route
from treadle.backend.program import Function
from treadle.checkpoints.views import View
from treadle.models import layers
from treadle.models.config import activation
from treadle.models.module import Module

ROLES = ("gate_proj", "up_proj", "down_proj")
# From an expert's number and its size, to where a checkpoint may have its gate, up and down.
Layout = Callable[[int, int], Sequence[View]]


def stacked(gate_up: str = "experts.gate_up_proj", down: str = "experts.down_proj") -> Layout:
    """All experts in two 3-D tensors, as transformers holds them. A gate lies above its up."""
    return lambda expert, size: (
        View(gate_up, expert, rows=range(size)),
        View(gate_up, expert, rows=range(size, 2 * size)),
        View(down, expert),
    )


def numbered(expert: int, size: int) -> Sequence[View]:
    """Each matrix by itself, under the names that Mixtral gave them."""
    return [View(f"experts.{expert}.{name}.weight") for name in ("w1", "w3", "w2")]


def route(module: Module, logits: str, top_k: int, **fields: Any) -> str:
    """`fields` are those of Route."""
    if not 0 < top_k <= module.width(logits):
        raise ValueError(f"it chooses {top_k} of {module.width(logits)} experts")
    return module(Route(top_k=top_k, **fields), logits, width=2 * top_k)


def experts(
    module: Module,
    x: str,
    routes: str,
    count: int,
    size: int,
    function: Function,
    layouts: Sequence[Layout] = (stacked(),),
    **fields: Any,
) -> str:
    """The weights are named like `experts.7.up_proj.weight`, or are cut from one of `layouts`.

    `fields` are those of Experts.
    """
    hidden = module.width(x)
    shapes = (size, hidden), (size, hidden), (hidden, size)
    names = []
    for expert in range(count):
        places = [layout(expert, size) for layout in layouts]
        for role, shape, *views in zip(ROLES, shapes, *places, strict=True):
            module.view(name := f"experts.{expert}.{role}.weight", *views)
            names.append(module.weight({name: shape}))
    gates, ups, downs = (tuple(names[role :: len(ROLES)]) for role in range(len(ROLES)))
    op = Experts(gates=gates, ups=ups, downs=downs, function=function, **fields)
    return module(op, x, routes)


def experts_block(
    layer: Module,
    x: str,
    config: Any,
    size: int,
    name: str = "mlp",
    router: str = "gate",
    layouts: Sequence[Layout] = (stacked(),),
    normalize: bool = True,
) -> str:
    """x + experts(norm(x)), chosen by a softmax: what stands in for the usual MLP block."""
    mlp, y = layer[name], layers.rms_norm(layer["post_attention_layernorm"], x)
    count = config.num_local_experts
    logits = layers.linear(mlp, y, {router: count}, is_router=True)
    routes = route(mlp, logits, config.num_experts_per_tok, normalize=normalize)
    return layers.add(mlp, x, experts(mlp, y, routes, count, size, activation(config), layouts))
